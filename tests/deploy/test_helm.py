"""The Helm chart: installed on a real API server, with its containers run in namespaces."""

import base64
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from podyard.access import certificates
from podyard_executor.hardware.tpu.cloud import facts_from_environment
from support import write_files
from support.machines import Machines
from support.nats import program
from support.other_user import ENVIRONMENT, python_for
from support.tools import ROOT, tool

pytestmark = pytest.mark.slow

CHART = ROOT / "deploy/helm/podyard"
(DOCUMENTED,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
ADMIN_TOKEN = "admin-of-the-test"
ACCOUNT = "/run/secrets/kubernetes.io/serviceaccount"


def helm(*words, values):
    command = [tool("helm"), *words, CHART, "--values", "-"]
    return subprocess.run(command, input=values, capture_output=True, text=True)


def test_the_manuals_values_pass_lint():
    done = helm("lint", "--strict", values=DOCUMENTED)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hosts: 4", "hosts: 3", "a slice of 16 chips, which is not 3 hosts with 4 each"),
        ("bucket: gs://BUCKET/checkpoints", "claim: ''", "every host must reach the checkpoints"),
        ("cpuDevices", "cpuDevice", "cpuDevice"),
    ],
)
def test_a_mistake_in_the_values_is_named(old, new, message):
    done = helm("template", values=DOCUMENTED.replace(old, new))
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr


class Kubernetes(Machines):
    """A real API server on the machine `api`, and a stand-in for the kubelets of the others."""

    def start_api_server(self):
        authority = certificates.new_authority()
        server = certificates.issue(authority, "api", ["api"])
        files = {"ca.crt": authority.certificate, "crt": server.certificate, "key": server.key}
        files["tokens"] = f"{ADMIN_TOKEN},admin,1,system:masters\n".encode()
        for name, content in files.items():
            (self.folder / name).write_bytes(content)
        self.start("api", "etcd", [tool("etcd"), "--data-dir=/srv/etcd", "--unsafe-no-fsync"])
        flags = f"""
            --etcd-servers=http://127.0.0.1:2379 --advertise-address={self.addresses["api"]}
            --tls-cert-file=crt --tls-private-key-file=key --token-auth-file=tokens
            --service-account-issuer=api --service-account-key-file=crt
            --service-account-signing-key-file=key --authorization-mode=RBAC
            --service-cluster-ip-range=10.0.0.0/24
        """
        self.start("api", "api", [tool("kube-apiserver"), *flags.split()], cwd=self.folder)
        self.until("api", lambda: self.ask("/api/v1/namespaces/default", check=False))

    def ask(self, path, body=None, token=ADMIN_TOKEN, check=True):
        words = [tool("curl"), "--silent", "--fail-with-body", "--cacert", self.folder / "ca.crt"]
        words += ["--oauth2-bearer", token, f"https://api:6443{path}"]
        words += [] if body is None else ["--json", json.dumps(body)]
        done = self.run("api", words, check=check)
        return None if done.returncode else json.loads(done.stdout)

    def find(self, kind, name):
        group = "apis/apps" if kind == "statefulsets" else "api"
        return self.ask(f"/{group}/v1/namespaces/default/{kind}/{name}")

    def install(self, values):
        (self.folder / "values.yaml").write_text(yaml.safe_dump(values))
        words = [tool("helm"), "upgrade", "--install", "podyard", CHART, "--values=values.yaml"]
        words += ["--kube-apiserver=https://api:6443", "--kube-ca-file=ca.crt"]
        done = self.run("api", [*words, f"--kube-token={ADMIN_TOKEN}"], cwd=self.folder)
        assert "unknown field" not in done.stderr

    def start_pod(self, machine, name, index):
        """Mount a pod's volumes, run its init containers, and start the others."""
        pod = self.find("statefulsets", name)["spec"]["template"]["spec"]
        self.shell(machine, "mount -t tmpfs none /run")
        if pod.get("automountServiceAccountToken", True):
            account = {"token": self.token_of(pod["serviceAccountName"]), "namespace": "default"}
            account["ca.crt"] = (self.folder / "ca.crt").read_text()
            write_files(Path(self.path(machine, ACCOUNT)), account)
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        everything = [*pod["initContainers"], *pod["containers"]]
        mounts = {m["mountPath"]: m["name"] for one in everything for m in one["volumeMounts"]}
        for target, volume in mounts.items():
            source = shlex.quote(str(self._volume(machine, volume, volumes.get(volume, {}))))
            self.shell(machine, f"mkdir -p {target}; mount --bind {source} {target}")
        for container in pod["initContainers"]:
            self.run(machine, *self.process_of(machine, container, index))
        for container in pod["containers"]:
            name = f"{machine}-{container['name']}"
            self.start(machine, name, *self.process_of(machine, container, index))
        return pod

    def await_ready(self, machine, pod):
        for container in pod["containers"]:
            if probe := container.get("readinessProbe", {}).get("httpGet"):
                words = [tool("curl"), "--fail", f"http://{machine}:{probe['port']}{probe['path']}"]
                self.until(
                    f"{machine}-{container['name']}",
                    lambda words=words: self.run("api", words, check=False).returncode == 0,
                )

    def token_of(self, account):
        path = f"/api/v1/namespaces/default/serviceaccounts/{account}/token"
        return self.ask(path, {})["status"]["token"]

    def process_of(self, machine, container, index):
        """A container's command, variables and working folder, with its capabilities alone."""
        fields = {
            "status.podIP": self.addresses[machine],
            "metadata.labels['apps.kubernetes.io/pod-index']": str(index),
        }
        env = ENVIRONMENT | {
            "PATH": f"{self.folder}/bin:/usr/bin:/bin",
            "KUBERNETES_SERVICE_HOST": "api",
            "KUBERNETES_SERVICE_PORT": "6443",
        }

        def expand(text):
            return re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], text)

        for one in container.get("env", ()):
            source = one.get("valueFrom")
            env[one["name"]] = (
                fields[source["fieldRef"]["fieldPath"]] if source else expand(one["value"])
            )
        added = container["securityContext"]["capabilities"].get("add", ())
        bounds = ",".join(["-all", *(f"+{name.lower()}" for name in added)])
        command = ["setpriv", f"--bounding-set={bounds}", *map(expand, container["command"])]
        return command, env, container.get("workingDir", "/")

    def _volume(self, machine, name, volume):
        owner = "all" if "persistentVolumeClaim" in volume else machine
        (folder := self.folder / "volumes" / owner / name).mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        if "configMap" in volume:
            write_files(folder, self.find("configmaps", volume["configMap"]["name"])["data"])
        if "secret" in volume:
            for key, value in self.find("secrets", volume["secret"]["secretName"])["data"].items():
                (folder / key).write_bytes(base64.b64decode(value))
                (folder / key).chmod(volume["secret"]["defaultMode"])
        return folder


@pytest.fixture
def kubernetes():
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("namespaces need root on Linux")
    python = python_for("nobody")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        programs = {
            "podyard": f"{python} -P -m podyard",
            "python": python,
            "nats-server": program(),
        }
        for script, command in programs.items():
            write_files(folder / "bin", {script: f'#!/bin/sh\nexec {command} "$@"\n'})
            (folder / "bin" / script).chmod(0o755)
        # The control plane's machine has the name of its Service.
        with Kubernetes(folder, ["api", "podyard", "node-0", "node-1"]) as kubernetes:
            kubernetes.start_api_server()
            yield kubernetes


def test_the_charts_own_commands_make_a_cluster_that_runs_a_job(kubernetes):
    values = yaml.safe_load(DOCUMENTED)
    values |= {"checkpoints": {"claim": "shared"}, "executors": {"jobsUser": "nobody"}}
    kubernetes.install(values)
    control = kubernetes.start_pod("podyard", "podyard-control", 0)
    kubernetes.install(values)  # An upgrade must leave the keys in their Secrets.
    pods = {f"node-{n}": kubernetes.start_pod(f"node-{n}", "podyard-cpus", n) for n in range(2)}
    for machine, pod in ({"podyard": control} | pods).items():
        kubernetes.await_ready(machine, pod)

    _, admins, _ = kubernetes.process_of("podyard", control["containers"][0], 0)

    def as_admin(*words):
        return kubernetes.run(
            "podyard", ["timeout", 90, "podyard", *words], admins, "/srv/tmp"
        ).stdout

    script = "hostname; whoami; cat /srv/podyard/key/*.nk || true"
    printed = as_admin("run", "--workers", 2, "--", "sh", "-c", script)
    assert all(word in printed for word in ("node-0", "node-1", "nobody", "Permission denied"))
    assert json.loads(as_admin("access", "add", "user", "alice", "--json"))["behind"] == {}

    own = kubernetes.token_of("podyard-control")
    assert not kubernetes.ask("/api/v1/namespaces/default/secrets", token=own, check=False)
    (tpu,) = kubernetes.find("statefulsets", "podyard-north")["spec"]["template"]["spec"][
        "containers"
    ]
    assert tpu["resources"]["limits"] == {"google.com/tpu": "4"}
    facts = facts_from_environment(kubernetes.process_of("node-0", tpu, 3)[1])
    assert (facts.name, facts.topology, facts.worker_id) == ("north", "4x4", "3")
    assert facts.hosts == tuple(f"podyard-north-{n}.podyard-north" for n in range(4))
