"""A cluster as `podyard access` sets it up: TLS, and a key and a role for every process."""

import contextlib
import os
import signal
import subprocess
import urllib.request

from podyard.access.folder import AccessFolder
from podyard.access.roster import Server
from podyard_proto.subjects import ALL_SERVICES
from support.cluster import PODYARD
from support.nats import program
from support.ports import free_port
from support.waiting import wait_until


def http_get(url):
    """The body, or `None` if the answer is not 200."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), opener.open(url, timeout=5) as answer:
        return answer.read().decode()
    return None


class Processes:
    """Named processes, each with a log in a folder. All end with the `with` block."""

    def __init__(self, folder):
        self.folder = folder
        self.running = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.running)):
            self.stop(name)

    def spawn(self, name, command, env=None, **options):
        with (self.folder / f"{name}.log").open("ab") as log:
            self.running[name] = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **options,
            )

    def stop(self, name, number=signal.SIGKILL):
        process = self.running.pop(name)
        process.send_signal(number)
        process.wait()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def until(self, name, condition):
        def met():
            assert self.running[name].poll() is None, f"{name} exited:\n{self.log(name)}"
            return condition()

        try:
            return wait_until(met, what=name)
        except AssertionError as error:
            error.add_note(self.log(name)[-2000:])
            raise


class Secured(Processes):
    """Its NATS servers start with the `with` block, and the rest with `start`."""

    def __init__(self, folder, servers=1, **names):
        super().__init__(folder)
        self.access = AccessFolder(folder / "access")
        wanted = [(role, name) for role, some in names.items() for name in some]
        self.servers = [Server("127.0.0.1", free_port()) for _ in range(servers)]
        self.access.init(self.servers, None, wanted)
        self.config = folder / "cluster.toml"
        self.config.write_text(f'checkpoint_dir = "{folder}/checkpoints"\n')
        self.http = {}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(self)
            for number in range(len(self.servers)):
                self.start_server(number)
            stack.pop_all()
        return self

    def start_server(self, number, *flags):
        name = f"nats-{number}"
        (self.folder / f"{name}.log").write_text("")
        self.spawn(name, [program(), "-c", "nats.conf", *flags], cwd=self.access.server(number))
        self.until(name, lambda: "Server is ready" in self.log(name))

    def bring_back_server(self, number):
        """Returns once it has caught up. Until then, to lose another is to lose two."""
        self.start_server(number, "--http_port", port := free_port())
        self.until(f"nats-{number}", lambda: http_get(f"http://127.0.0.1:{port}/healthz"))

    def start_gatekeepers(self, *numbers):
        """One beside each of these servers, or of all. Returns once they are healthy."""
        names = {f"gatekeeper-{n}": n for n in numbers or range(len(self.servers))}
        for name, number in names.items():
            self.http[name] = f"127.0.0.1:{free_port()}"
            words = ["access", "serve", self.access.server(number), "--http", self.http[name]]
            self.spawn(name, [*PODYARD, *words])
        for name in names:
            self.until(name, lambda name=name: http_get(f"http://{self.http[name]}/healthz"))

    def restart_servers(self):
        for number in range(len(self.servers)):
            self.stop(f"nats-{number}")
        for number in range(len(self.servers)):
            self.start_server(number)

    def credentials(self, name):
        return self.access.credentials(self.access.read().principals[name].role, name)

    def url(self, name):
        return f"{self.access.read().url}?creds={self.credentials(name)}"

    def start(self, *names, flags=(), podyard=PODYARD, env=None, devices=1):
        """Services, and executors with `flags`. Returns once all are healthy."""
        for name in names:
            self.http[name] = f"127.0.0.1:{free_port()}"
            if name in ALL_SERVICES:
                words = ["serve", name, "--config", self.config]
            else:
                words = ["executor", "--devices", devices, "--dir", self.folder / name, *flags]
                words += ["--name", name]
            login = {"PODYARD_URL": self.access.read().url, "PODYARD_CREDS": self.credentials(name)}
            self.spawn(name, [*podyard, *words, "--http", self.http[name]], login | (env or {}))
        for name in names:
            self.until(name, lambda name=name: http_get(f"http://{self.http[name]}/healthz"))
