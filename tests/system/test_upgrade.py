"""docs/upgrading.md, followed from the first release with jobs running."""

import json
import re
import shutil
import signal

import pytest

from podyard import Client
from podyard.access.folder import AccessFolder
from podyard_proto.subjects import SERVICES
from support import Cluster, free_port, podyard, wait_until
from support.paths import PROGRAMS
from support.release import export_release
from support.secured import Processes, Secured
from support.toy import Toys

pytestmark = pytest.mark.slow

PAGE = PROGRAMS.parents[1] / "docs" / "upgrading.md"
HOSTS = "h0", "h1"
ELASTIC = """
program = "{program}:program"
steps = 1000000
resources.devices_per_worker = 1
elastic = {{ min_workers = 1, max_workers = 2, cooldown = 0 }}
"""


class Released(Secured):
    """A secured cluster whose access folder the release has made. It notes the page's steps."""

    def __init__(self, folder):
        Processes.__init__(self, folder)
        self.old = export_release(folder / "release")
        self.servers = [f"127.0.0.1:{free_port()}"]
        self.http, self.steps = {}, []
        names = "--servers", *self.servers, "--users", "alice", "--hosts", *HOSTS
        made = podyard("access", "init", *names, cwd=folder, env=self.old)
        assert made.returncode == 0, made.stderr
        self.access = AccessFolder(folder / "podyard-access")
        self.config = folder / "cluster.toml"
        self.config.write_text(f'checkpoint_dir = "{folder}/checkpoints"\n')

    def cli(self, *words, user="admin", env=None):
        done = podyard(*words, url=self.url(user), cwd=self.folder, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def follow(self, step, host="", env=None):
        self.steps.append(step)
        return self.cli(*step.replace("HOST", host).split()[1:], env=env)

    def upgrade_host(self, host):
        self.follow("podyard drain HOST --wait", host)
        self.stop(host, signal.SIGTERM)
        self.steps.append("podyard executor")
        self.start(host, devices=3)
        self.follow("podyard undrain HOST", host)
        return self.follow("podyard hosts")


class Jobs(Cluster):
    """The waits of a test cluster, for a client of any other."""

    client = None

    def __init__(self, client):
        self.client = client


def test_the_steps_keep_jobs_running_and_change_no_bit(tmp_path):
    with Released(tmp_path) as cluster, Client(cluster.url("alice")) as client:
        old, jobs = cluster.old, Jobs(client)
        toys = Toys(jobs, tmp_path)
        cluster.start(*SERVICES, *HOSTS, devices=3, env=old)

        def submit_with_old_client(program):
            (code := tmp_path / program).mkdir()
            for module in PROGRAMS.glob("*.py"):
                shutil.copy(module, code)
            (code / "job.toml").write_text(ELASTIC.format(program=program))
            told = cluster.cli("submit", code / "job.toml", "--json", user="alice", env=old)
            return json.loads(told)["job_id"]

        def all_step_on(*hosts):
            for job in running:
                jobs.until(job, lambda s: sorted(w.host for w in s.workers) == list(hosts))
                toys.stepping(job, len(hosts))

        running = replicated, sharded = [submit_with_old_client(p) for p in ("toy", "heavy")]
        all_step_on(*HOSTS)
        generations = [client.status(job).generation for job in running]

        cluster.follow("podyard backup before-upgrade.backup", env=old)
        cluster.follow("podyard access init")
        cluster.follow("podyard access reload")
        cluster.steps.append("podyard access serve podyard-access/servers/nats-0")
        cluster.start_gatekeepers()
        for service in SERVICES:
            cluster.stop(service, signal.SIGTERM)
        cluster.steps += [f"podyard serve {service}" for service in SERVICES]
        cluster.start(*SERVICES)
        all_step_on(*HOSTS)
        assert [client.status(job).generation for job in running] == generations

        # Released executors take a new job, unless it has a field that they would ignore.
        small = {"command": ["true"], "resources": {"devices_per_worker": 1}}
        newer = client.submit(small | {"max_output_gb": 1}, ship=False)
        jobs.completed(client.submit(small, ship=False))
        assert "the executor does not know max_output_gb" in client.status(newer).reason

        listed = cluster.upgrade_host("h0")
        assert re.search(r"h0 .* \d+\.\d+\S* +\d+\.\d+.*\nh1 .* unknown +unknown", listed)
        jobs.completed(newer)
        all_step_on("h1")
        cluster.upgrade_host("h1")
        all_step_on(*HOSTS)

        written = re.findall(r"^podyard .*", PAGE.read_text(), re.MULTILINE)
        assert list(dict.fromkeys(cluster.steps)) == written
        assert replicated in cluster.cli("jobs", user="alice", env=old)
        assert "h1" in cluster.cli("hosts", user="alice", env=old)
        for job in running:
            ends = wait_until(lambda job=job: toys.events(job, "GenerationEnded"))
            assert {end["cause"] for end in ends} == {"stopped"}, ends
        client.cancel(sharded)
        rested = toys.rest(replicated)
        toys.assert_undisturbed(rested, {"resources": {"devices_per_worker": 1}})
