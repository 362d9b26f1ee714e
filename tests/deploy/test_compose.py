"""compose.yaml, as Compose reads it, and run without Docker."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support.machines import Machines
from support.nats import program
from support.tools import ROOT, tool

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def services():
    words = tool("docker-compose"), "--profile", "*", "config", "--format", "json"
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_images_are_pinned_ports_are_on_loopback_and_daemons_have_health_checks(services):
    dockerfile = (ROOT / "Dockerfile").read_text()
    images = [service["image"] for service in services.values()]
    for image in images + re.findall(r"^FROM (\S+)", dockerfile, re.MULTILINE):
        assert re.search(r":v?\d+\.\d+\.\d+", image)
    assert re.findall(r"^USER (.*)", dockerfile, re.MULTILINE) == [services["nats"]["user"]]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert {name for name in services if "healthcheck" not in services[name]} == {"init", "admin"}


def test_the_image_owns_every_folder_that_a_volume_is_written_in(services):
    words = (ROOT / "Dockerfile").read_text().split()
    for name in ("init", "executor"):
        for mount in services[name]["volumes"]:
            if not mount.get("read_only"):
                assert any(Path(word).is_relative_to(mount["target"]) for word in words), mount


def test_no_container_starts_in_a_volume_since_docker_would_give_that_to_root(services):
    for service in services.values():
        volumes = [mount["target"] for mount in service["volumes"] if mount["type"] == "volume"]
        assert not any(map(Path(service.get("working_dir", "/")).is_relative_to, volumes))


def test_prometheus_compose_and_systemd_agree_on_the_ports(services):
    unit = (ROOT / "deploy/systemd/podyard@.service").read_text()
    ports = dict(re.findall(r"PORT_(\w+)=(\d+)", unit))
    unit = (ROOT / "deploy/systemd/podyard-gatekeeper.service").read_text()
    (ports["gatekeeper"],) = re.findall(r"--http \S+:(\d+)", unit)
    config = (ROOT / "deploy/prometheus/prometheus.yml").read_text()
    assert set(re.findall(r"(\w+):(\d{4})", config)) == set(ports.items())
    del ports["provisioner"]  # Compose has none.
    for name, port in ports.items():
        assert services[name]["command"][-1] == f"0.0.0.0:{port}"
        assert services[name]["healthcheck"]["test"][-1] == port


class Containers(Machines):
    """Each service gets its own command, variables and mounts, word for word."""

    def create(self, machine, service):
        for mount in sorted(service["volumes"], key=lambda mount: mount["target"]):
            source = self.folder / "volumes" / mount["source"]  # A bind's path is absolute.
            if mount["type"] == "volume":
                source.mkdir(parents=True, exist_ok=True)
            mode, target = "ro" if mount.get("read_only") else "rw", mount["target"]
            bind = f"mount --bind -o {mode} {shlex.quote(str(source))} {target}"
            self.shell(machine, f"mkdir -p {target}; {bind}")

    def up(self, machine, service):
        self.create(machine, service)
        command = [program() if word == "nats-server" else word for word in service["command"]]
        self.start(machine, machine, command, *settings(service))

    def await_health(self, machine, service):
        check = service["healthcheck"]["test"][1:]
        self.until(machine, lambda: self.run(machine, check, check=False).returncode == 0)


def settings(service):
    return service.get("environment"), service.get("working_dir", "/")


def test_the_files_own_commands_make_a_cluster_that_runs_a_job(services, tmp_path):
    daemons = {name: name for name in ("gatekeeper", "scheduler", "layout", "membership")}
    replicas = services["executor"]["deploy"]["replicas"]
    daemons |= {f"executor-{number}": "executor" for number in range(replicas)}
    with Containers(tmp_path, ["init", "nats", "admin", *daemons]) as containers:

        def run(name, *command):
            service = services[name]
            return containers.run(name, command or service["command"], *settings(service)).stdout

        for name in ("init", "admin"):
            containers.create(name, services[name])
        run("init")
        password = (tmp_path / "volumes/grafana-password/password").read_text()
        containers.up("nats", services["nats"])
        for machine, name in daemons.items():
            containers.up(machine, services[name])
        for machine, name in daemons.items():
            containers.await_health(machine, services[name])

        run("init")  # As at every `docker compose up`.
        assert (tmp_path / "volumes/grafana-password/password").read_text() == password != ""
        hosts = json.loads(run("admin", "podyard", "hosts", "--json"))
        assert {host["host"] for host in hosts} == {"host-0", "host-1"}

        run("admin", "podyard", "access", "add", "user", "alice")
        alice = "PODYARD_CREDS=/srv/podyard/access/users/alice/alice.nk"
        job = "--set", "resources.workers=2", "--", "sh", "-c", "ls tiny-gpt; hostname"
        printed = run("admin", "env", alice, "podyard", "run", *job)
        assert all(word in printed for word in ("train.py", "executor-0", "executor-1"))
