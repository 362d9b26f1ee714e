"""The tutorial, typed into a shell as it stands, on a secured cluster."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import podyard
from podyard_proto import subjects
from support.paths import ROOT
from support.secured import Secured


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_researchers_day(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    (folder := tmp_path / "laptop").mkdir()
    script = ""
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S):
        if language == "sh":
            script += text
        else:
            (folder / text.split()[1]).write_text(text)
    with Secured(tmp_path, user=["alice"], host=["h0"]) as secured:
        secured.start(*subjects.SERVICES, "h0")
        own = {
            "PODYARD_URL": secured.url("alice"),
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "XDG_DATA_HOME": str(tmp_path / "data"),
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
            # The packages are downloaded only once on this machine.
            "UV_CACHE_DIR": subprocess.getoutput(f"{sys.executable} -m uv cache dir"),
        }
        done = subprocess.run(
            ["timeout", "800", "bash", "-exc", script],
            cwd=folder,
            env=os.environ | own,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    for said in "waves completed at step 20", "rank 0: worker, main thread", "JAX 0.10.2":
        assert said in done.stdout
    assert (folder / "loss.png").stat().st_size
    assert list(folder.glob("trace/plugins/profile/*/rank-0.xplane.pb"))
    with np.load(folder / "results/model.npz") as model:
        assert model["in"].shape == podyard.load(folder / "checkpoint")["params"]["in"].shape
