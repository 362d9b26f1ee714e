import pytest
from hypothesis import given
from hypothesis import strategies as st

from podyard_proto import subjects
from podyard_proto.job import JobSpec
from podyard_proto.parsing import (
    InvalidInput,
    format_duration,
    parse,
    parse_duration,
    parse_gigabytes,
)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(90, 90), ("90", 90), ("90s", 90), ("1h30m", 5400), ("1.5 H", 5400), ("250ms", 0.25)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-5", "soon", "5 parsecs", "1h30", "nan", "1e999"])
def test_what_is_no_duration(text):
    with pytest.raises(InvalidInput, match="is not a duration"):
        parse_duration(text)


@given(st.floats(0, 1e8))
def test_a_formatted_duration_reads_back_nearly_the_same(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05, abs=0.5)


def test_sizes():
    assert [parse_gigabytes(size) for size in (32, "32GB", "512MiB", "1t")] == [32, 32, 0.5, 1024]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"step": 5}, "unknown field 'step'; did you mean 'steps'?"),
        ({"workers": 2}, "did you mean 'resources.workers'?"),
        ({"elastic": {"min_worker": 2}}, "did you mean 'min_workers'?"),
        ({"priority": "hihg"}, "priority: unknown value 'hihg'; did you mean 'high'?"),
        ({"steps": "many"}, "steps: Expected `int | null`, got `str`"),
        ({"resources": {"workers": 0}}, "resources.workers: Expected `int` >= 1"),
        ({"name": "a.b"}, "name: 'a.b' is not allowed"),
        ({"grace": "a while"}, "grace: 'a while' is not a duration"),
        ({"command": ["true"]}, "either `program` or `command`"),
        ({"elastic": {"min_workers": 3, "max_workers": 2}}, "min_workers (3) is above"),
    ],
)
def test_a_bad_spec_names_its_fault(fields, message):
    with pytest.raises(InvalidInput) as refusal:
        parse(JobSpec, {"program": "train:program"} | fields)
    assert message in str(refusal.value)


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner),
    max_leaves=6,
)


@given(st.sampled_from(JobSpec.__struct_fields__), ANYTHING)
def test_any_value_in_any_field_is_accepted_or_refused(field, value):
    try:
        spec = parse(JobSpec, {"command": ["true"], field: value})
    except InvalidInput as refusal:
        assert str(refusal)
    else:
        assert spec.command


@pytest.mark.parametrize("name", ["", "a.b", "*", ">", "a b", "a\n", "x" * 64])
def test_a_name_cannot_alter_a_subject(name):
    with pytest.raises(InvalidInput, match="is not allowed"):
        subjects.job("admin", name)
