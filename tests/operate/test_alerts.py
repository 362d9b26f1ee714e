import subprocess
from pathlib import Path

import pytest

from support.prometheus import program


@pytest.mark.slow
@pytest.mark.parametrize("words", ["check config prometheus.yml", "test rules alerts_test.yml"])
def test_promtool_passes(words):
    folder = Path(__file__).parents[2] / "deploy/prometheus"
    subprocess.run([program("promtool"), *words.split()], cwd=folder, check=True)
