"""A cluster whose parts share no loopback and no disk, and speak to the bus over TLS."""

import json
import shutil

import pytest

from podyard.access.folder import AccessFolder
from podyard.access.roster import Server
from podyard_proto.subjects import SERVICES
from support import wait_until
from support.machines import Machines
from support.nats import program
from support.tools import ROOT

pytestmark = pytest.mark.slow

HOSTS = ("h0", "h1", "h2")
JOB = """
program = "toy:program"
steps = 1000000
resources.workers = 2
"""


def test_a_job_survives_a_lost_host_with_no_loopback_or_disk_in_common(tmp_path):
    access = AccessFolder(tmp_path / "access")
    wanted = [("user", "alice"), *(("host", name) for name in HOSTS)]
    roster = access.init([Server.parse("bus")], None, wanted)
    with Machines(tmp_path, ["bus", "control", "laptop", *HOSTS]) as machines:

        def login(machine, name):
            key = access.credentials(roster.principals[name].role, name)
            shutil.copytree(key.parent, machines.path(machine, f"/srv/{name}"))
            return {"PODYARD_URL": roster.url, "PODYARD_CREDS": f"/srv/{name}/{key.name}"}

        shutil.copytree(access.server(0), machines.path("bus", "/srv/nats"))
        machines.start("bus", "nats", [program(), "-c", "nats.conf"], cwd="/srv/nats")
        for name in SERVICES:
            machines.start("control", name, ["podyard", "serve", name], login("control", name))
        for name in HOSTS:
            command = "podyard", "executor", "--devices", 1, "--address", machines.addresses[name]
            machines.start(name, name, command, login(name, name))
        alice = login("laptop", "alice")
        shutil.rmtree(access.path)

        def ask(*words):
            done = machines.run("laptop", ["podyard", *words, "--json"], alice, "/srv/job")
            return json.loads(done.stdout)

        def status_once(condition):
            def met():
                status = ask("status", job)
                assert status["ended_at"] is None, status
                return condition(status) and status

            return wait_until(met, 180, interval=1)

        toy = ROOT / "tests/programs/toy.py"
        machines.run("laptop", ["install", "-D", toy, "/srv/job/toy.py"])
        with open(machines.path("laptop", "/srv/job/job.toml"), "w") as file:
            file.write(JOB)
        job = ask("submit", "job.toml")["job_id"]
        before = status_once(lambda status: status["step"] > 10)
        assert "is not shared" in " ".join(before["warnings"])

        machines.power_off(lost := before["workers"][0]["host"])
        after = status_once(lambda status: status["generation"] > 1 and status["workers"])
        after = status_once(lambda status: status["step"] > after["step"] + 5)
        assert {worker["host"] for worker in after["workers"]} == set(HOSTS) - {lost}
        # There was no checkpoint, so the state came to the new host over the network.
        starts = [event for event in ask("events", job) if event["type"] == "GenerationStarted"]
        source = starts[-1]["generation"]["source"]
        assert (source["step"] > 0, source.get("checkpoint")) == (True, None)
