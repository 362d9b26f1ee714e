import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from podyard import Client
from podyard.local import processes
from podyard.local.cluster import LocalCluster
from podyard_executor.common.snapshot_slots import Slot
from support.waiting import wait_until

PODYARD = (sys.executable, "-P", "-m", "podyard")


def podyard(*words, url=None, cwd=None, env=None, timeout=180):
    """Run the real command. The result has `.returncode`, `.stdout` and `.stderr`."""
    environment = os.environ | ({"PODYARD_URL": url} if url else {}) | (env or {})
    return subprocess.run(
        [*PODYARD, *map(str, words)],
        env=environment,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def is_gone(pid):
    try:
        return not processes.is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True


class Cluster:
    """A real local cluster, as `podyard up` makes it. It cannot outlive the test's process.

    with Cluster(tmp_path / "cluster", hosts=3, config='failure_timeout = "3s"') as cluster:
        job = cluster.submit({"program": "train:program", "steps": 9}, {"train.py": SOURCE})
        cluster.until(job, lambda status: status.step > 2)
        cluster.kill_host("host-1")
        cluster.up()
    """

    def __init__(self, folder, hosts=None, devices_per_host=None, pod=None, config=""):
        self.local = LocalCluster(folder)
        self.folder = self.local.folder
        self.folder.create()
        #: The services read it again when it is written.
        self.config = folder / "cluster.toml"
        self.config.write_text(textwrap.dedent(config))
        self._shape = {"hosts": hosts, "devices_per_host": devices_per_host, "pod": pod}
        self._jobs = 0
        self.client = None

    def __enter__(self):
        self.up(**self._shape)
        self.client = Client(self.url)
        return self

    def __exit__(self, *_):
        self.client.close()
        self.down(grace=0)

    def up(self, **shape):
        """Start whatever is missing; `hosts=` adds more."""
        ready = self.local.up(config=self.config, **shape)
        self.url = ready.url
        self.metrics = dict(zip(list(ready.processes)[1:], ready.metrics, strict=True))

    def down(self, **grace):
        self.local.down(**grace)

    @property
    def pids(self):
        """Of what runs now, by name: nats, scheduler, layout, membership, host-0, supervisor."""
        return {name: process.pid for name, process in processes.running(self.folder).items()}

    def signal(self, name, number):
        os.kill(self.pids[name], number)

    def kill(self, name):
        """SIGKILL one program. The supervisor starts it again, unless it is a host."""
        os.kill(pid := self.pids[name], signal.SIGKILL)
        wait_until(lambda: is_gone(pid), what=f"{name} to die")

    def family(self, name):
        """A program's process, then all its descendants."""
        process = psutil.Process(self.pids[name])
        return [process, *process.children(recursive=True)]

    def kill_host(self, name):
        """SIGKILL an executor and all that it started, as a power cut would."""
        family = self.family(name)
        processes.send(family, signal.SIGKILL)
        wait_until(lambda: not any(map(processes.is_alive, family)), what=f"{name} to die")

    def snapshots(self, host):
        """The steps of the sealed snapshots, and parts of snapshots, in a host's memory."""
        steps = set()
        for fd in Path(f"/proc/{self.pids[host]}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # It closed a file while we looked.
                if "podyard-snapshot" in os.readlink(fd):
                    with fd.open("rb") as slot:
                        steps.add(Slot(slot.fileno()).step)
        return sorted(steps - {-1})

    def log(self, name):
        return self.folder.log(name).read_text()

    def cli(self, *words, **options):
        return podyard(*words, url=self.url, **options)

    def json(self, *words):
        done = self.cli(*words, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def submit(self, spec, files=None, **options):
        """Unless the spec has a `workdir`, it gets a new one that holds `files`."""
        self._jobs += 1
        workdir = self.folder.path / "workdirs" / str(self._jobs)
        workdir.mkdir(parents=True)
        write_files(workdir, files or {})
        return self.client.submit({"workdir": workdir} | spec, **options)

    def until(self, job_id, condition, timeout=120):
        """The first status that meets the condition. Fails at once if the job ends without."""

        def met():
            status = self.client.status(job_id)
            if condition(status):
                return status
            assert status.ended_at is None, f"{status}\n{self.output(job_id)}"
            return None

        try:
            return wait_until(met, timeout, interval=0.05)
        except AssertionError as error:
            error.add_note(f"last status: {self.client.status(job_id)}")
            raise

    def completed(self, job_id, timeout=180):
        return self.until(job_id, lambda status: status.state == "completed", timeout)

    def output(self, job_id):
        return "\n".join(line.text for line in self.client.logs(job_id))

    def logged(self, job_id, pattern):
        """Wait for words in a log: until a job has ended, its log lags behind its status."""
        return wait_until(lambda: re.search(pattern, self.output(job_id)), what=repr(pattern))

    def cancel_all(self):
        """Leave a shared cluster idle for the next test."""
        for job in self.client.jobs():
            if job.ended_at is None:
                with contextlib.suppress(Exception):  # It may end by itself first.
                    self.client.cancel(job.job_id)
                self.client.wait(job.job_id, timeout=60)
