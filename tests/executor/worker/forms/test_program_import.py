import sys

import pytest

from podyard_executor.worker.forms.program_import import load_plan
from podyard_proto.job import JobSpec

PROGRAM = """
import podyard
def program():
    return podyard.Map(fn=lambda state, batch: batch, data=list(range(ROWS)), batch_size=1)
"""


@pytest.fixture
def steps_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["template", "7"])

    def load(module, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return load_plan(JobSpec(program=f"{module}:program")).steps

    return load


def test_a_module_that_parses_arguments_gets_its_defaults(steps_of):
    parsing = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--rows", default=3)
ROWS = parser.parse_args().rows
"""
    assert steps_of("parsing_job", {"parsing_job.py": parsing + PROGRAM}) == 3


def test_a_program_may_be_under_src(steps_of):
    files = {"src/inner/job.py": f"from inner.size import ROWS{PROGRAM}"}
    assert steps_of("inner.job", files | {"src/inner/size.py": "ROWS = 4"}) == 4


def test_a_program_beside_src_imports_from_it_last(steps_of):
    files = {"outer_job.py": f"import colorsys\nfrom outer_size import ROWS{PROGRAM}"}
    files |= {"src/outer_size.py": "ROWS = 5", "src/colorsys.py": "raise ImportError"}
    assert steps_of("outer_job", files) == 5
