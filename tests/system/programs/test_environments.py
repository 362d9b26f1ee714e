"""A job's own project, and its secrets. uv is real, and each test makes its lock file."""

import json
import os
import subprocess
import sys
import urllib.request

import psutil
import pytest

from podyard import InvalidInput
from support.cluster import write_files
from support.packages import make_project, make_wheel
from support.paths import ROOT

SECRET = "hf_Zq8/pw+4711abcdef"
GANG = {"resources": {"workers": 2}}


def in_project(folder, python=sys.executable):
    """Part of a job. uv finds the project's Python on the path, and may download none."""
    path = os.pathsep.join([os.path.dirname(os.path.realpath(python)), os.defpath])
    return {
        "workdir": folder,
        "project": True,
        "env": {"PATH": path, "UV_PYTHON_DOWNLOADS": "never"},
    }


def test_a_project_is_built_once_a_host_and_only_from_its_lock(cluster, tmp_path):
    make_wheel(tmp_path / "wheels", 7, needs="")
    make_project(tmp_path, ["lucky"])
    make_wheel(tmp_path / "wheels", 8, needs="", version="2")
    code = "import importlib.util as u, lucky; print(lucky.NUMBER, u.find_spec('numpy'))"
    spec = in_project(tmp_path) | {"command": ["python", "-c", code]}
    logs = []
    for number in range(2):
        write_files(tmp_path, {"notes.py": f"RUN = {number}"})
        cluster.completed(job := cluster.submit(spec | {"resources": {"workers": 3}}))
        logs.append(sorted(cluster.output(job).splitlines()))
    assert logs == [["7 None"] * 3 + ["installing the project's uv.lock"] * 3, ["7 None"] * 3]

    def failure():
        status = cluster.client.wait(cluster.submit(spec | GANG), timeout=60)
        assert status.state == "failed" and "cannot install the project on host-" in status.reason
        return status.reason

    project = tmp_path / "pyproject.toml"
    project.write_text(project.read_text().replace("'lucky'", "'lucky>=2'"))
    assert "needs to be updated" in failure()
    (tmp_path / "uv.lock").write_text("version = 1\n<<<<<<< HEAD\n")
    assert "Failed to parse `uv.lock`" in failure()


def test_a_program_is_refused_a_jax_that_podyard_does_not_support(cluster, tmp_path):
    make_wheel(tmp_path / "wheels", 0, needs="", name="jax", version="0.4.1")
    spec = in_project(make_project(tmp_path, ["jax"]))
    words = r"JAX 0\.4\.1, and a program needs one that Podyard supports: >=[\d.]+,<=[\d.]+"
    with pytest.raises(InvalidInput, match=words):
        cluster.submit(spec | {"program": "main:program"})
    unchecked = cluster.submit(spec | {"program": "main:program"}, ship=False)
    assert "JAX 0.4.1" in cluster.client.wait(unchecked, timeout=60).reason
    cluster.completed(cluster.submit(spec | {"command": ["python", "-c", "import jax"]}))


PROGRAM = """
import sys, jax, optax, podyard, study
import numpy as np

def program():
    print("runs", sys.version_info[:2] >= (3, 12), jax.__version__, study.NAME)
    return podyard.Train(
        init=lambda key: jax.numpy.zeros(()),
        loss=lambda w, batch, key: ((w - batch) ** 2).mean(),
        optimizer=optax.sgd(0.25),
        data=np.ones(8, "float32"),
        batch_size=4,
        partitions=2,
    )
"""


@pytest.mark.slow
def test_a_program_trains_with_its_own_python_jax_and_package(cluster, tmp_path):
    python = subprocess.check_output([ROOT / ".ci/newest-python"], text=True).strip()
    if not python:
        pytest.skip("needs Python 3.12 or later")
    write_files(tmp_path, {"main.py": PROGRAM, "src/study/__init__.py": "NAME = 'first'"})
    backend = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
    make_project(tmp_path, ["jax==0.12.1"], python, offline=False, more=backend)
    spec = in_project(tmp_path, python)
    job = cluster.submit(spec | GANG | {"program": "main:program", "steps": 10})
    status = cluster.completed(job)
    assert status.metrics["loss"] < 1e-4 and status.checkpoint and not status.warnings
    assert cluster.output(job).count("runs True 0.12.1 first") == 2

    write_files(tmp_path, {"src/study/__init__.py": "NAME = 'second'"})
    code = "import podyard, study; print(study.NAME, podyard.Train.__name__)"
    cluster.completed(job := cluster.submit(spec | {"command": ["python", "-c", code]}))
    assert cluster.output(job).endswith("second Train")


LEAKY = """
import os, sys, time
token = os.environ["HF_TOKEN"]
print("token", token, "pin", os.environ["PIN"], "length", len(token))
print("x" * (16 * 1024 - 9) + token, file=sys.stderr)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.02)
raise ValueError(f"401 for {token!r} and {os.environ['PIN']}")
"""


def test_a_secret_reaches_the_job_and_is_shown_nowhere(cluster, tmp_path, monkeypatch):
    spec = {"command": ["python", "main.py", str(tmp_path / "go")], "secrets": ["HF_TOKEN", "PIN"]}
    monkeypatch.setenv("PIN", "z9z9")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with pytest.raises(InvalidInput, match="HF_TOKEN is not set"):
        cluster.submit(spec)
    monkeypatch.setenv("HF_TOKEN", SECRET)
    job = cluster.submit(spec, {"main.py": LEAKY})
    cluster.logged(job, rf"token \$HF_TOKEN pin \$PIN length {len(SECRET)}")

    seen = []
    for name in cluster.pids:
        for process in cluster.family(name):
            try:
                seen += process.cmdline()
            except psutil.NoSuchProcess:
                continue
    assert "main.py" in seen
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    seen += [opener.open(url).read().decode() for url in cluster.metrics.values()]
    (tmp_path / "go").touch()
    status = cluster.client.wait(job, timeout=60)
    assert "401 for '$HF_TOKEN' and $PIN" in status.reason
    seen += [repr(status), json.dumps(list(cluster.client.events())), cluster.output(job)]
    seen += map(cluster.log, cluster.metrics)
    for part in (SECRET[:9], SECRET[9:], "z9z9"):
        assert part not in "\n".join(seen)


def test_the_status_says_which_variables_were_overridden(cluster):
    env = {"JAX_PLATFORMS": "tpu", "PODYARD_RANK": "9", "PYTHONPATH": "lib", "MINE": "1"}
    status = cluster.completed(cluster.submit({"command": ["true"], "env": env}))
    (warning,) = status.warnings
    assert warning.startswith("Podyard overrides JAX_PLATFORMS, PODYARD_RANK of [env]")
