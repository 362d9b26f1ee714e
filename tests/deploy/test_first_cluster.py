"""docs/first-cluster.md, followed on two machines made of namespaces."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from podyard.local import processes
from support import wait_until
from support.machines import Machines
from support.nats import program
from support.other_user import ENVIRONMENT, python_for
from support.paths import ROOT
from support.tools import tool

pytestmark = pytest.mark.slow

#: Each machine gets system folders of its own, and seems to run systemd.
OWN_SYSTEM = """
cp -a /etc /srv/etc && mount --bind /srv/etc /etc
for folder in /run /var/lib /var/log /home; do mount -t tmpfs -o mode=755 none $folder; done
mkdir -p /run/systemd/system /srv/bin /srv/empty
install -d -m 777 /srv/checkpoints
"""
SYSTEMCTL = r"""
import os, re, shlex, string, subprocess, sys
import psutil
from podyard.local.processes import identity

if sys.argv[1] == "restart":
    unit = open(f"/etc/systemd/system/{sys.argv[2]}.service").read().replace("\\\n", " ")
    settings = re.findall(r"^Environment=(.*)", unit, re.M)
    settings += [open(path).read() for path in re.findall(r"^EnvironmentFile=(.*)", unit, re.M)]
    variables = dict(pair.split("=", 1) for pair in shlex.split(" ".join(settings)))
    line = string.Template(re.search(r"^ExecStart=(.*)", unit, re.M)[1]).substitute(variables)
    log = open("/srv/unit.log", "a")
    child = subprocess.Popen(
        shlex.split(line), env=os.environ | variables, cwd="/", stdout=log, stderr=log
    )
    open("/srv/unit.pid", "w").write(identity(psutil.Process(child.pid)))
"""


@pytest.fixture
def machines(tmp_path):
    with Machines(tmp_path, ["control", "worker"]) as machines:
        python = python_for("nobody")
        scripts = {
            "podyard": f'#!/bin/sh\nexec {python} -P -m podyard "$@"\n',
            "systemctl": f"#!{python}\n{SYSTEMCTL}",
        }
        for name in machines.addresses:
            machines.shell(name, OWN_SYSTEM)
            for script, text in scripts.items():
                (path := Path(machines.path(name, f"/srv/bin/{script}"))).write_text(text)
                path.chmod(0o755)
        yield machines
        for name in reversed(machines.addresses):
            if (known_as := Path(machines.path(name, "/srv/unit.pid"))).exists():
                print(Path(machines.path(name, "/srv/unit.log")).read_text()[-3000:])
                if unit := processes.find(known_as.read_text()):
                    processes.send([unit, *unit.children(recursive=True)], 9)


def test_five_commands_lead_to_a_job_on_a_secured_cluster(machines, tmp_path):
    page = (ROOT / "docs/first-cluster.md").read_text().partition("\n## ")[0]
    commands = re.findall(r"^sudo (.*)", page, re.M)
    assert len(commands) == 5
    control, join, run = (line for line in commands if line.startswith("podyard"))
    variables = ENVIRONMENT | {
        "PATH": "/srv/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "PODYARD_NATS_SERVER": program(),
    }

    def do(machine, line, check=True):
        words = ["timeout", "60", *shlex.split(line)]
        return machines.run(machine, words, variables, "/srv/empty", check)

    (token,) = re.findall(r"podyard join (\S+)", do("control", control).stdout)
    joined = do("worker", join.replace("TOKEN", token))
    assert f"This is main-0, at {machines.addresses['worker']}" in joined.stderr
    assert re.search(r"\bworker\n", do("control", run).stdout)
    assert "podyard-jobs\n" in do("control", "podyard run -- whoami").stdout
    again = do("control", f"podyard join {token} --foreground", check=False)
    assert (again.returncode, "used up" in again.stderr) == (2, True)

    access = "--dir /var/lib/podyard/access"
    listed = json.loads(do("control", f"podyard access list {access} --json").stdout)
    assert {"name": "main-0", "role": "host", "credentials": "", "pod": "main"} in listed
    do("control", f"podyard access revoke main-0 {access}")
    wait_until(lambda: '"lost"' in do("control", "podyard hosts --json").stdout)

    units = []
    for machine, name in (("control", "podyard-control"), ("worker", "podyard-executor")):
        text = Path(machines.path(machine, f"/etc/systemd/system/{name}.service")).read_text()
        units.append(tmp_path / f"{name}.service")
        units[-1].write_text(text)
    words = tool("systemd-analyze"), "verify", "--man=no", *units
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, re.findall(".*podyard.*", done.stderr)) == (0, [])
