import codecs

import numpy as np
import pytest
from msgspec.structs import replace

from podyard import InvalidInput
from podyard.job_file import load_job

FORMS = {
    "toml": """
program = "train:program"
steps = 1e3
estimate = "1h30m"
[params]
rate = 3e-4
day = 2024-02-01
on = true
note = "café"
[env]
THREADS = 8
VERSION = 3.10
DEBUG = true
[resources]
topology = "4x4"
""",
    "yaml": """
program: train:program
steps: 1e3
estimate: 1h30m
params: {rate: 3e-4, day: 2024-02-01, on: yes, note: café}
env:
  THREADS: 8
  VERSION: 3.10
  DEBUG: true
labels:
resources:
  topology: 4x4
""",
    "json": """{"program": "train:program", "steps": 1e3, "estimate": "1h30m",
"params": {"rate": 3e-4, "day": "2024-02-01", "on": true, "note": "café"},
"env": {"THREADS": 8, "VERSION": 3.10, "DEBUG": true}, "resources": {"topology": "4x4"}}""",
}
SAVED_AS = {
    "plain": str.encode,
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
}


@pytest.fixture
def job(tmp_path):
    def load(text, name="job.toml", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_job(tmp_path / name, **options)

    return load


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_job(job, tmp_path, form, saved_as):
    data = SAVED_AS[saved_as](FORMS[form])
    spec = job(data, f"my job.{form}")
    assert (spec.name, spec.steps, spec.estimate) == ("my-job", 1000, 5400)
    assert spec.params == {"rate": 3e-4, "day": "2024-02-01", "on": True, "note": "café"}
    assert spec.env == {"THREADS": "8", "VERSION": "3.10", "DEBUG": "true"}
    assert (spec.resources.topology, spec.workdir) == ("4x4", str(tmp_path))
    assert job(data, "no-suffix") == replace(spec, name="no-suffix")


def test_yaml_has_no_surprises(job):
    spec = job(
        "command: [sleep, 010, no]\n"
        "params:\n  base: &base {a: 1, b: 2}\n  more: {<<: *base, b: 3}\n"
        "  padded: 010\n  clock: 1:30\n  quoted: '5'\n  tagged: !!str 5\n  nothing:\n",
        "job.yaml",
    )
    assert spec.command == ("sleep", "010", "no")
    assert spec.params == {
        "base": {"a": 1, "b": 2},
        "more": {"a": 1, "b": 3},
        "padded": 10,
        "clock": "1:30",
        "quoted": "5",
        "tagged": "5",
        "nothing": None,
    }


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("job.yaml", "steps: 1\nsteps: 2", "'steps' is given twice"),
        ("job.json", '{"steps": 1, "steps": 2}', "'steps' is given twice"),
        ("job.toml", "steps = 1\nsteps = 2\n", "line 2"),
        ("job.yaml", "a: 1\n\tb: 2", "line 2"),
        ("job.yaml", "a: !!python/name:os.system", "is not supported"),
        ("job.yaml", "a: &a [*a]", "nested too deeply"),
        pytest.param("job.yaml", ALIASES, "more than 1,000,000 values", id="aliases"),
        ("job.json", "[1]", "expected a table"),
        ("job.toml", "", "either `program` or `command`"),
        ("job.toml", b"\nname = 'caf\xe9'", "line 2 is not UTF-8"),
        ("job.toml", "program = 'a:b'\nparams.clip = inf", "params.clip: inf cannot be sent"),
        ("job.toml", "command = 'ls | wc'", "no shell runs it"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(job, name, text, message):
    with pytest.raises(InvalidInput) as refusal:
        job(text, name)
    assert name in str(refusal.value)
    assert message in str(refusal.value)


def test_overrides(job):
    overrides = ["params.a=1e-3", "params.b=[1, x]", "params.c=#1: x=y", "params.d.e=false"]
    overrides += ["params.f='7'", "env.N=007", "name=12", "elastic=null", "resources.workers=2"]
    spec = job("command = \"python 'a b.py'\"\n[elastic]", overrides=overrides)
    assert spec.params == {"a": 1e-3, "b": [1, "x"], "c": "#1: x=y", "d": {"e": False}, "f": "7"}
    assert (spec.env, spec.name, spec.elastic) == ({"N": "007"}, "12", None)
    assert (spec.command, spec.resources.workers) == (("python", "a b.py"), 2)
    for bad, message in [("steps", "FIELD=VALUE"), ("program.x=1", "program is no table")]:
        with pytest.raises(InvalidInput, match=message):
            job("program = 'a:b'", overrides=[bad])


@pytest.mark.parametrize(
    ("source", "expected"),
    [("old", "{}/old"), ("a/b", "{}/a/b"), ("j-12ab", "j-12ab"), ("gs://b/c", "gs://b/c")],
)
def test_paths_are_relative_to_the_file(job, tmp_path, source, expected):
    (tmp_path / "old").mkdir()
    spec = job(f"program='a:b'\nworkdir='src'\n[checkpoint]\ndir='../out'\ninit_from='{source}'")
    assert (spec.workdir, spec.checkpoint.dir) == (f"{tmp_path}/src", f"{tmp_path.parent}/out")
    assert spec.checkpoint.init_from == expected.format(tmp_path)


def test_a_sweep_may_pass_numpy_values_and_its_spec_is_left_alone():
    base = {"program": "a:b", "params": {"depth": 2}}
    spec = load_job(base, {"rate": np.float64(0.5), "sizes": np.arange(2)})
    assert spec.params == {"depth": 2, "rate": 0.5, "sizes": [0, 1]}
    assert base == {"program": "a:b", "params": {"depth": 2}}
    assert load_job(spec) == spec
