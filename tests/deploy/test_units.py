"""The systemd units, and the TPU VM's start-up script against a stand-in for the cloud."""

import os
import re
import shlex
import string
import subprocess
import sys

import pytest
from cyclopts import App

from podyard.cli.commands import serve
from support.nats import program
from support.tools import ROOT, tool

UNITS = ROOT / "deploy/systemd"
METADATA = {
    "attributes/podyard-url": "tls://nats-0:4222",
    "attributes/podyard-release": "gs://bucket/0.1.0",
    "attributes/instance-id": "north",
    "attributes/agent-worker-number": "3",
    "network-interfaces/0/ip": "192.0.2.7",
}


def arguments(unit, command, variables, instance=""):
    """What Podyard makes of a unit's ExecStart."""
    text = (UNITS / unit).read_text().replace("\\\n", " ").replace("%i", instance)
    pairs = " ".join(re.findall(r"^Environment=(.*)", text, re.MULTILINE)).split()
    (line,) = re.findall(r"^ExecStart=(.*)", text, re.MULTILINE)
    line = string.Template(line).substitute(dict(pair.split("=") for pair in pairs) | variables)
    app = App()
    app.command(command.command, name=command.__name__.rpartition(".")[2])
    return app.parse_args(shlex.split(line)[1:], exit_on_error=False)[1].arguments


def test_each_service_has_a_port_of_its_own_on_loopback():
    names = "scheduler", "layout", "membership", "provisioner"
    found = [arguments("podyard@.service", serve, {}, name) for name in names]
    assert [one["service"] for one in found] == list(names)
    assert [one["http"] for one in found] == [f"127.0.0.1:940{n}" for n in (1, 2, 3, 4)]


@pytest.mark.slow
def test_systemd_accepts_the_units(tmp_path):
    for unit in UNITS.iterdir():
        text = unit.read_text().replace("/opt/podyard/bin", os.path.dirname(sys.executable))
        (tmp_path / unit.name).write_text(text.replace("=nats-server", f"={program()}"))
    names = "podyard-nats.service", "podyard@layout.service", "podyard-executor.service"
    words = tool("systemd-analyze"), "verify", "--man=no", *(tmp_path / name for name in names)
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, re.findall(".*podyard.*", done.stderr)) == (0, [])


@pytest.mark.slow
def test_shellcheck_accepts_the_scripts():
    scripts = list((ROOT / "deploy").rglob("*.sh"))
    done = subprocess.run([tool("shellcheck"), *scripts], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
