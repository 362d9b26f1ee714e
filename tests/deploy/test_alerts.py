import subprocess

import pytest

from support.paths import ROOT
from support.prometheus import program


@pytest.mark.slow
@pytest.mark.parametrize("words", ["check config prometheus.yml", "test rules alerts_test.yml"])
def test_promtool_passes(words):
    folder = ROOT / "deploy/prometheus"
    subprocess.run([program("promtool"), *words.split()], cwd=folder, check=True)
