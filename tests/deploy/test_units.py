"""The systemd units, and the TPU VM's start-up script against a stand-in for the cloud."""

import http.server
import os
import re
import shlex
import string
import subprocess
import sys
import threading

import pytest
from cyclopts import App

from podyard.cli.commands import executor, serve
from support import write_files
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


@pytest.fixture
def metadata():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            value = METADATA.get(self.path.removeprefix("/computeMetadata/v1/instance/"))
            self.send_response(200 if value and self.headers["Metadata-Flavor"] else 404)
            self.end_headers()
            self.wfile.write((value or "").encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_start_up_script_installs_once_and_sets_up_the_executor(tmp_path, metadata):
    tool("curl")
    effects = {
        "gcloud": f'cp "{UNITS}/podyard-executor.service" "$4"; touch "$4/podyard-0.1.0.whl"',
        "uv": 'mkdir -p "$DESTDIR/opt/podyard"',
        "id": "false",
        **dict.fromkeys(("python3", "useradd", "systemctl"), "true"),
    }
    for name, effect in effects.items():
        script = f'#!/bin/sh\necho "{name} $*" >>"$DESTDIR/calls"\n{effect}\n'
        (write_files(tmp_path / "bin", {name: script}) / name).chmod(0o755)
    path = f"{tmp_path}/bin:{os.environ['PATH']}"
    environment = {"PATH": path, "DESTDIR": str(tmp_path), "GCE_METADATA_IP": metadata}
    for _ in range(2):
        subprocess.run([ROOT / "deploy/tpu/startup.sh"], env=environment, check=True)

    calls = (tmp_path / "calls").read_text()
    assert (calls.count("podyard-0.1.0.whl[tpu]"), calls.count("systemctl restart")) == (1, 2)
    assert (tmp_path / "etc/systemd/system/podyard-executor.service").exists()
    lines = (tmp_path / "etc/podyard/podyard.env").read_text().splitlines()
    variables = dict(line.split("=", 1) for line in lines)
    assert variables["PODYARD_CREDS"] == "/etc/podyard/key/north-3.nk"
    flags = arguments("podyard-executor.service", executor, variables)["flags"]
    assert (flags.name, flags.address, flags.http) == ("north-3", "192.0.2.7", "192.0.2.7:9400")
    assert f"useradd --system --create-home {flags.worker_user}" in calls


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
    scripts = [path for top in ("deploy", "services") for path in (ROOT / top).rglob("*.sh")]
    done = subprocess.run([tool("shellcheck"), *scripts], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
