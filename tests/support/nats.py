import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import time
from functools import cache

from nats.js.errors import NotFoundError

from podyard.local.nats_server import find_nats_server
from podyard_shared import bus
from podyard_shared.bus import streams
from podyard_shared.settings.cluster import ClusterSettings
from support.ports import free_port
from support.waiting import wait_until

program = cache(find_nats_server)


async def form_streams(url, restart):
    """Make the streams on three new servers. NATS 2.10 now and then leaves one out of its first
    election for good, and only a restart of all mends that."""
    client, errors = await bus.connect(url, name="admin"), []
    try:
        for _ in range(5):
            deadline = time.monotonic() + 15
            while time.monotonic() < deadline:
                try:
                    js = client.jetstream(timeout=1)
                    return await streams.ensure_streams(js, ClusterSettings(replicas=3))
                except bus.BUS_ERRORS as error:
                    errors.append(error)
                    await asyncio.sleep(0.1)
            restart()
    finally:
        await bus.close(client)
    raise AssertionError(f"the three NATS servers formed no group: {errors[-1]}")


async def streams_answer(client):
    """Whether each stream answers several times running, and no server says it has no leader."""
    js = client.jetstream(timeout=2)
    try:
        for config in streams.configs(ClusterSettings()) * 5:
            with contextlib.suppress(NotFoundError):
                await js.get_msg(config.name, 1)
    except bus.BUS_ERRORS:
        return False
    return True


class NatsServer:
    """A real server with JetStream. It keeps its port and its store across restarts."""

    def __init__(self, folder, config=""):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.process = None
        (folder / "nats.conf").write_text(
            f"listen: 127.0.0.1:{self.port}\n"
            f'jetstream {{ store_dir: "{folder}", sync_interval: always }}\n'
            f'log_file: "{folder}/nats.log"\n{config}\n'
        )

    def start(self):
        self.process = subprocess.Popen([program(), "-c", self.folder / "nats.conf"])
        wait_until(self._greets, what="nats-server to listen")
        return self

    def stop(self):
        """Kill it, as a crash would."""
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)  # Its threads stop one by one.

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def _greets(self):
        assert self.process.poll() is None, f"nats-server exited; see {self.folder}/nats.log"
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
                return connection.recv(4) == b"INFO"
        except OSError:
            return False
