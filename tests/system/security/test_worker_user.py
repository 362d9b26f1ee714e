"""Jobs as another OS user than the owner of the executor's credentials."""

import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from podyard import Client
from podyard_proto.subjects import SERVICES
from support import is_gone, podyard, wait_until
from support.other_user import ENVIRONMENT, python_for
from support.paths import ROOT
from support.secured import Secured

#: A job that looks at its own executor, as a curious user's would.
LOOK = """
import json, os, sys

def is_allowed(action):
    try:
        action()
    except PermissionError:
        return False
    return True

key, executor = sys.argv[1], int(sys.argv[2])
print(json.dumps({
    "ids": [*os.getresuid(), *os.getresgid()],
    "groups": os.getgroups(),
    "home": os.environ["HOME"],
    "key": is_allowed(lambda: open(key)),
    "environment": is_allowed(lambda: open(f"/proc/{executor}/environ")),
    "signal": is_allowed(lambda: os.kill(executor, 0)),
    "workdir": is_allowed(lambda: open("mine", "w")),
}))
"""


@pytest.fixture(scope="module")
def secured():
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("changing the user needs root on Linux")
    python = python_for("nobody")
    with tempfile.TemporaryDirectory() as name, Secured(Path(name), host=["h0"]) as cluster:
        os.chmod(name, 0o755)
        (cluster.folder / "checkpoints").mkdir()
        shutil.chown(cluster.folder / "checkpoints", "nobody")
        cluster.start(*SERVICES)
        (cluster.folder / "closed").mkdir(mode=0o700)
        path = {"PATH": f"{cluster.folder}/closed/bin:{os.environ['PATH']}"}
        options = {"podyard": (python, "-P", "-m", "podyard"), "env": ENVIRONMENT | path}
        cluster.start("h0", flags=("--worker-user", "nobody"), **options)
        cluster.python = python
        yield cluster


@pytest.fixture
def client(secured):
    with Client(secured.url("admin")) as client:
        yield client


def test_a_job_can_reach_neither_the_executor_nor_its_key(secured, client, tmp_path):
    (tmp_path / "look.py").write_text(LOOK)
    executor = secured.running["h0"].pid
    command = [secured.python, "look.py", str(secured.credentials("h0")), str(executor)]
    job = client.submit({"command": command, "workdir": tmp_path})
    assert client.wait(job, 60).state == "completed"
    nobody = pwd.getpwnam("nobody")
    assert json.loads(next(client.logs(job)).text) == {
        "ids": [nobody.pw_uid] * 3 + [nobody.pw_gid] * 3,
        "groups": os.getgrouplist("nobody", nobody.pw_gid),
        "home": nobody.pw_dir,
        "key": False,
        "environment": False,
        "signal": False,
        "workdir": True,
    }
    assert 0 not in psutil.Process(executor).uids()


def test_the_executor_writes_nowhere_for_a_job_that_the_job_could_not(secured, client, tmp_path):
    forbidden = secured.folder / "roots"
    spec = {"command": ["true"], "workdir": tmp_path, "checkpoint": {"dir": str(forbidden)}}
    status = client.wait(client.submit(spec), 60)
    assert ("Permission denied" in status.reason, forbidden.exists()) == (True, False)


def test_a_cancelled_job_is_gone(client, tmp_path):
    job = client.submit({"command": ["sleep", "600"], "workdir": tmp_path})
    pid = wait_until(lambda: next((worker.pid for worker in client.status(job).workers), None))
    client.cancel(job)
    assert (client.wait(job, 60).state, is_gone(pid)) == ("cancelled", True)


def test_looking_inside_a_job_is_done_as_its_user(secured, client, tmp_path):
    (tmp_path / "main.py").write_text("import signal\nopen('ready', 'w')\nsignal.pause()\n")
    job = client.submit({"command": [secured.python, "main.py"], "workdir": tmp_path})
    wait_until(lambda: any(worker.pid for worker in client.status(job).workers))
    script = f"until [ -e ready ]; do sleep 0.02; done; id -un; cat {secured.credentials('h0')}"
    result = client.exec(job, ["sh", "-c", script])
    assert (result.stdout, "Permission denied" in result.stderr) == ("nobody\n", True)
    assert "No such file" in client.exec(job, ["no-such-program"]).stderr
    stacks = podyard("stacks", job, url=secured.url("admin"))
    assert "main.py:3 in <module>" in stacks.stdout, stacks
    client.cancel(job)
    assert client.wait(job, 60).generation == 1


@pytest.mark.slow
def test_a_program_trains_saves_and_prunes_as_that_user(client, tmp_path):
    shutil.copy(ROOT / "tests/programs/toy.py", tmp_path)
    saving = {"every_steps": 2, "keep": 1}
    spec = {"program": "toy:program", "steps": 8, "workdir": tmp_path, "checkpoint": saving}
    status = client.wait(client.submit(spec), 180)
    assert status.state == "completed", status.reason
    final = Path(status.checkpoint)
    assert final.owner() == "nobody"
    wait_until(lambda: list(final.parent.glob("step-*")) == [final])


def test_a_folder_that_the_user_cannot_reach_is_named(secured):
    folder = secured.folder / "closed" / "h1"
    words = "executor", "--worker-user", "nobody", "--dir", folder, "--url", secured.url("h0")
    command = [secured.python, "-P", "-m", "podyard", *words, "--devices", "1"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=60)
    assert (done.returncode, f"nobody cannot write in {folder}" in done.stderr) == (2, True), done


def test_an_unknown_user_is_named(tmp_path, nats_server):
    words = "executor", "--worker-user", "no-such-user", "--dir", tmp_path, "--devices", 1
    done = podyard(*words, url=nats_server.url)
    assert (done.returncode, "has no user 'no-such-user'" in done.stderr) == (2, True)
