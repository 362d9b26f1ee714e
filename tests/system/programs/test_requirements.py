"""pip is real, and installs wheels that the tests make."""

import json
import os

import pytest

from podyard_executor.workspace import environments
from podyard_executor.workspace.environments import Environment
from podyard_proto.job import JobSpec
from support.cluster import podyard, write_files
from support.packages import make_wheel

WHEEL = "lucky-1-py3-none-any.whl"
OFFLINE = {"PIP_NO_INDEX": "1"}
PROGRAM = """
import lucky, podyard

def program():
    return podyard.Map(fn=lambda _, batch: {"n": batch}, data=[lucky.NUMBER], batch_size=1)
"""


def folder_for(root, requirements, user="ada"):
    environment = Environment(
        root / "environments", user, JobSpec(program="a:b", requirements=requirements), root
    )
    environment.close()
    return environment.folder


def test_an_environment_is_shared_only_where_it_would_be_the_same(tmp_path):
    assert folder_for(tmp_path, ("a", "b")) == folder_for(tmp_path, ("b", "a"))
    assert folder_for(tmp_path, ("a",)) != folder_for(tmp_path, ("a",), user="bob")
    make_wheel(tmp_path, 7)
    before = folder_for(tmp_path, (f"./{WHEEL}",))
    make_wheel(tmp_path, 8)
    assert folder_for(tmp_path, (f"./{WHEEL}",)) != before


def test_old_environments_are_dropped_unless_they_are_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "KEPT", 2)
    root = tmp_path / "environments"
    held = Environment(root, "ada", JobSpec(program="a:b", requirements=("held",)), tmp_path)
    folders = [held.folder, *(folder_for(tmp_path, (name,)) for name in "abcd")]
    for age, folder in enumerate(folders):
        os.utime(folder, (age, age))
    environments.trim(root)
    held.close()
    assert set(root.iterdir()) == {held.folder, *folders[-2:]}


@pytest.mark.slow
def test_requirements_are_installed_once_for_programs_and_commands(cluster, tmp_path):
    make_wheel(write_files(tmp_path, {"main.py": PROGRAM}), 7)
    spec = {"workdir": tmp_path, "requirements": [f"./{WHEEL}"], "env": OFFLINE}
    job = cluster.submit(spec | {"program": "main:program"})
    assert cluster.completed(job).metrics == {"n": 7}

    command = spec | {"command": ["python", "-c", "import lucky; print(lucky.NUMBER)"]}
    logs = []
    for _ in range(2):
        cluster.completed(job := cluster.submit(command | {"resources": {"workers": 3}}))
        logs.append(sorted(cluster.output(job).splitlines()))
    assert logs == [["7"] * 3 + [f"installing ./{WHEEL}"] * 3, ["7"] * 3]

    job = cluster.submit(command | {"requirements": ["./missing-1-py3-none-any.whl"]})
    status = cluster.client.wait(job, timeout=120)
    assert status.state == "failed"
    assert "cannot install the requirements" in status.reason and "missing-1" in status.reason


@pytest.mark.slow
def test_check_installs_them_too_and_keeps_the_hosts_jax(tmp_path):
    spec = {"program": "main:program", "requirements": [f"./{WHEEL}"], "env": OFFLINE}
    folder = write_files(tmp_path / "job", {"main.py": PROGRAM, "job.json": json.dumps(spec)})
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    make_wheel(folder, 7)
    done = podyard("check", folder / "job.json", env=cache)
    assert done.returncode == 0, done.stderr
    make_wheel(folder, 7, needs="jax<0.4")
    done = podyard("check", folder / "job.json", env=cache)
    assert done.returncode == 2
    assert "cannot install the requirements" in done.stderr and "jax<0.4" in done.stderr


@pytest.mark.slow
def test_a_gang_gets_the_versions_that_one_host_chose(cluster, tmp_path):
    index = tmp_path / "index"
    make_wheel(index, 1, needs="", version="1")
    files = {"requirements.txt": "-r deps/base.txt\n", "deps/base.txt": "lucky>=1  # any\n"}
    spec = {
        "command": ["python", "-c", "import lucky; print('has', lucky.NUMBER)"],
        "requirements": ["-r requirements.txt"],
        "env": OFFLINE | {"PIP_FIND_LINKS": str(index)},
    }
    cluster.completed(cluster.submit(spec, files))
    # One host now has version 1, and the others would choose version 2.
    make_wheel(index, 2, needs="", version="2")
    cluster.completed(job := cluster.submit(spec | {"resources": {"workers": 3}}, files))
    (pinned,) = (e for e in cluster.client.events(job) if e["type"] == "PackagesPinned")
    (version,) = (pin[-1] for pin in pinned["pins"] if pin.startswith("lucky=="))
    lines = [line for line in cluster.output(job).splitlines() if line.startswith("has")]
    assert lines == [f"has {version}"] * 3
