"""Folders of the checkout that tests need."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
#: The programs that tests submit as jobs.
PROGRAMS = ROOT / "tests" / "programs"
