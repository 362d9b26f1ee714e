"""`podyard check` on programs that misbehave as they load."""

import json

import pytest

from podyard.cli import main
from support import write_files


@pytest.fixture
def check(tmp_path, capsys):
    def check(source, *words):
        write_files(tmp_path, {"odd.py": source, "job.toml": "program = 'odd:program'\nsteps = 1"})
        return main(["check", str(tmp_path / "job.toml"), *words]), capsys.readouterr().err

    return check


def test_a_program_that_dies_is_reported_with_its_last_output(check):
    code, error = check("import os; os.write(2, b'out of luck\\n'); os._exit(7)")
    assert code == 2
    assert "odd:program exited with 7 as it loaded\nout of luck" in error


def test_a_program_that_takes_too_long_is_ended(check):
    assert "did not load in 0.1 s" in check("import time; time.sleep(600)", "--timeout", "0.1s")[1]


def test_a_program_has_its_streams_and_its_exit_to_itself(check, tmp_path):
    source = """
        import atexit, io, pathlib, sys

        atexit.register(pathlib.Path("tidied").touch)
        print("." * 2**22, end="", flush=True)
        sys.stdout = io.StringIO()
        raise ValueError(f"the input was {sys.stdin.read()!r}")
    """
    code, error = check(source)
    assert code == 2 and "ValueError: the input was ''" in error
    assert {path.name for path in tmp_path.iterdir()} == {"odd.py", "job.toml", "tidied"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"params": {"a": "x" * 200_000}}, "the job is too large"),
        ({"params": {"a": json.loads("[" * 120 + "]" * 120)}}, "nested more than 100 deep"),
        ({"resources": {"accelerator": "v5e", "topology": "3x7"}}, "has no topology 3x7"),
        ({"resources": {"device_percent": 50}, "reservation": "exclusive"}, "no device_percent"),
        ({"after": ["yesterday"]}, "there is no job yesterday"),
        ({"checkpoint": {"init_from": "nowhere"}}, "no folder or job is 'nowhere'"),
    ],
)
def test_what_any_cluster_would_refuse_is_refused(tmp_path, capsys, fields, cause):
    (tmp_path / "job.json").write_text(json.dumps({"command": ["true"]} | fields))
    assert main(["check", str(tmp_path / "job.json")]) == 2
    assert cause in capsys.readouterr().err
