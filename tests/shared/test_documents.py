"""Job, cluster and topology files as people save them: the same result, or the cause by name."""

import codecs
import contextlib
import json

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from podyard.job_file import load_job
from podyard_proto.parsing import InvalidInput, parse_duration, parse_gigabytes
from podyard_shared.documents import read_document
from podyard_shared.settings.cluster import load_settings
from podyard_shared.settings.layout import load_topology

properties = settings(
    max_examples=60, deadline=None, suppress_health_check=list(HealthCheck), database=None
)


def choice(word):
    return st.sampled_from([word, word.upper(), word.title(), word.replace("_", "-"), f" {word} "])


NINETY_MINUTES = [5400, 5400.0, "5400", "90m", "1h30m", "1H 30M", "1.5 hours", "01:30:00"]
TWO_GIGABYTES = [2, "2", "2GB", "2 gb", "2Gi", "2GiB", "2048M", "2048 MiB"]
DURATION, SIZE = st.sampled_from(NINETY_MINUTES), st.sampled_from(TWO_GIGABYTES)
SHAPE = st.sampled_from(["2x4", "2X4", "2 x 4", "2\u00d74"])


def table(**fields):
    is_drawn = lambda value: isinstance(value, st.SearchStrategy)  # noqa: E731
    return st.fixed_dictionaries({k: v if is_drawn(v) else st.just(v) for k, v in fields.items()})


#: How each kind of file is read, its spellings, and what must come of every one.
KINDS = {
    "job": (
        load_job,
        table(
            program="train:program",
            priority=choice("high"),
            time_limit=DURATION,
            resources=table(memory_gb=SIZE, topology=SHAPE),
            elastic=table(policy=choice("cost")),
        ),
        lambda j: (
            (j.priority, j.time_limit, j.resources.memory_gb, j.resources.topology)
            == ("high", 5400, 2, "2x4")
            and j.elastic.policy == "cost"
        ),
    ),
    "cluster": (
        load_settings,
        table(
            strategy=choice("least_served"),
            retention=table(output_size=SIZE),
            queues=table(research=table(priority=choice("low"), time_limit=DURATION)),
        ),
        lambda c: (
            (c.strategy, c.retention.output_size) == ("least_served", 2)
            and (c.queues["research"].priority, c.queues["research"].time_limit) == ("low", 5400)
        ),
    ),
    "topology": (
        load_topology,
        table(
            pods=table(
                name="north",
                kind=st.sampled_from(["v5e", "V5E"]),
                topology=SHAPE,
                hosts=[{"name": "a", "coordinates": [0, 0]}, {"name": "b", "coordinates": [0, 1]}],
            ).map(lambda pod: [pod])
        ),
        lambda t: (t.pods[0].topology, t.pods[0].hosts[1].place) == ("2x4", (0, 1, 0)),
    ),
}


def toml_value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml_value(k)} = {toml_value(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


WRITERS = {
    "toml": lambda tree: "".join(f"{toml_value(k)} = {toml_value(v)}\n" for k, v in tree.items()),
    "yaml": lambda tree: yaml.safe_dump(tree, allow_unicode=True),
    "json": lambda tree: json.dumps(tree, indent=1, ensure_ascii=False),
}


@st.composite
def saved(draw, tree):
    """A file's suffix and bytes."""
    form = draw(st.sampled_from(list(WRITERS)))
    text = WRITERS[form](tree) + draw(st.sampled_from(["", "\n\n", "  \n"]))
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"])))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]))
    return draw(st.sampled_from([form, form.upper()])), text.encode(encoding)


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def write(suffix, data):
        (path := folder / f"file.{suffix}").write_bytes(data)
        return path

    return write


@pytest.mark.parametrize("kind", KINDS)
@properties
@given(data=st.data())
def test_every_way_to_spell_and_save_a_file_gives_the_same(write, kind, data):
    load, spellings, is_right = KINDS[kind]
    assert is_right(load(write(*data.draw(saved(data.draw(spellings))))))


@pytest.mark.parametrize("kind", KINDS)
@properties
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_by_name(write, kind, data):
    load, spellings, _ = KINDS[kind]
    suffix, content = data.draw(saved(data.draw(spellings)))
    at, cut = data.draw(st.integers(0, len(content))), data.draw(st.integers(0, 8))
    path = write(suffix, content[:at] + data.draw(st.binary(max_size=4)) + content[at + cut :])
    try:
        load(path)
    except InvalidInput as error:
        assert path.name in str(error)


WORDS = st.text(st.characters(categories=["L", "P", "S"]), max_size=8).map("x{}".format)
VALUES = st.recursive(
    st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(-1e30, 1e30) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@properties
@given(data=st.data(), tree=st.dictionaries(WORDS, VALUES, min_size=1, max_size=3))
def test_all_formats_give_back_the_values_that_were_written(write, data, tree):
    assert read_document(write(*data.draw(saved(tree)))) == tree


@given(st.text("0123456789.:-eE+ hmsdGBi\u0661", max_size=12))
def test_a_quantity_is_finite_and_not_negative_or_it_is_refused(text):
    for parse in (parse_duration, parse_gigabytes):
        with contextlib.suppress(InvalidInput):
            assert 0 <= parse(text) < float("inf")


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("toml", 'max_devices = "16"', "max_devices: '16' is text; write it without quotes"),
        ("toml", "[queues.research]\nquota = -1", "queues.research.quota: Expected `int` >= 0"),
        ("toml", "[queues.a]\nborrow_limit = 1", "queues.a: a borrow_limit needs a quota"),
        ("toml", 'ageing = "1:30"', "ageing: '1:30' is not a duration"),
        ("toml", "strategy = \u201cfifo\u201d", "typographic quotes"),
        ("toml", 'strategy =\u00a0"fifo"', "no-break"),
        ("yaml", "strategy:\u00a0fifo\nbackfill: no", "no-break"),
        ("toml", '```toml\nstrategy = "fifo"\n```', "Markdown fence"),
        ("toml", 'checkpoint_dir = "C:\\Users"', "must be doubled"),
    ],
)
def test_what_is_hard_to_see_is_named(write, suffix, text, message):
    with pytest.raises(InvalidInput) as refusal:
        load_settings(write(suffix, codecs.BOM_UTF8 + text.encode()))
    assert message in str(refusal.value)


WIDE = "a: &a {" + ",".join(f"k{n}: 1" for n in range(1500)) + "}\n"
EXPLOSIVE = {
    "text.yaml": (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 200}]", "16,000,000 characters"),
    "merges.yaml": (WIDE + f"b: {{<<: [{'*a,' * 1000}]}}", "1,000,000 values"),
    "dotted.toml": ("a." * 100_000 + "a = 1", "nested too deeply"),
    "inline.toml": ("b = {" + '"a" .' * 100_000 + "a = 1}", "nested too deeply"),
    "digits.toml": ("a = 0x" + "f" * 100_000, "too many digits"),
    "large.json": (" " * 3_000_000, "larger than 2 MiB"),
}


@pytest.mark.parametrize("name", EXPLOSIVE)
def test_a_file_that_would_blow_up_is_refused(tmp_path, name):
    text, message = EXPLOSIVE[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInput, match=message):
        read_document(tmp_path / name)


def test_a_long_word_that_is_nearly_a_number_is_text(tmp_path):
    word = "1" * 200_000 + "x"
    (tmp_path / "a.yaml").write_text(f"a: {word}")
    assert read_document(tmp_path / "a.yaml") == {"a": word}


@pytest.mark.parametrize(
    ("name", "text", "hint"),
    [
        ("a.json", '// mine\n{"a": 1}', "JSON has no comments"),
        ("a.json", '{"a": 1,\n}', "comma"),
        ("a.yaml", "a:\n\tb: 1", "spaces, not tabs"),
    ],
)
def test_a_habit_from_another_format_is_named(tmp_path, name, text, hint):
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInput, match=hint):
        read_document(tmp_path / name)
