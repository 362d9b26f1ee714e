"""A local cluster's folder: what should run there, and what does."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import msgspec

from podyard.errors import PodyardError
from podyard_proto.base import Value
from podyard_proto.parsing import InvalidInput
from podyard_shared import atomic
from podyard_shared.wording import counted

FORMAT = 1
USER = "admin"
LOOPBACK = "127.0.0.1"


class ProcessSpec(Value, frozen=True):
    """How to start one process of a local cluster."""

    command: tuple[str, ...]
    #: Where it serves /metrics and /healthz; for NATS, where clients connect.
    port: int
    is_host: bool = False


class ClusterShape(Value, frozen=True):
    """The hosts and the config file that were asked of `podyard up`."""

    hosts: int = 2
    #: `None` is the accelerators that this machine has, which only one host can own.
    devices_per_host: int | None = 1
    pod: str | None = None
    config: str | None = None

    def describe(self) -> str:
        if self.pod:
            return f"an emulated {self.pod}"
        if self.devices_per_host is None:
            return "one host with this machine's devices"
        return f"{counted(self.hosts, 'host')} with {counted(self.devices_per_host, 'CPU device')}"


class ClusterPlan(Value, frozen=True):
    """All that should run in a local cluster. It is stored as `state/cluster.json`."""

    format: int
    password: str
    shape: ClusterShape
    #: In the order in which they start.
    programs: dict[str, ProcessSpec]
    environment: dict[str, str]

    @property
    def url(self) -> str:
        return f"nats://{USER}:{self.password}@{LOOPBACK}:{self.programs['nats'].port}"


def data_home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "podyard"


class ClusterFolder:
    """The folder in which a local cluster keeps its plan, logs, data and checkpoints."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = (path or data_home() / "cluster").expanduser().absolute()
        self.state = self.path / "state"
        self.logs = self.path / "logs"
        self.hosts = self.path / "hosts"
        #: Where the provisioner keeps the pods of `local` sources.
        self.pods = self.hosts / "pods"
        self.checkpoints = self.path / "checkpoints"
        #: While this file exists, the supervisor restarts nothing.
        self.stopping = self.state / "stopping"
        self.nats_config = self.state / "nats.conf"
        self._plan = self.state / "cluster.json"

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # A folder that holds the user's own files keeps its mode; our parts are private.
            if not any(self.path.iterdir()):
                self.path.chmod(0o700)
            for part in (self.state, self.logs, self.hosts, self.checkpoints):
                part.mkdir(exist_ok=True, mode=0o700)
                with contextlib.suppress(FileExistsError), (part / ".gitignore").open("x") as file:
                    file.write("*\n")  # Keeps the password out of commits and bundles.
            if self.state.stat().st_uid != os.getuid():
                raise InvalidInput(f"{self.state} belongs to another user")
            self.state.chmod(0o700)
        except OSError as error:
            raise InvalidInput(f"cannot use {self.path}: {error.strerror}") from None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, so that only one `up` or `down` works on it at a time."""
        with (self.state / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def read_plan(self) -> ClusterPlan | None:
        try:
            fields = msgspec.json.decode(self._plan.read_bytes(), type=dict)
            if (found := fields.get("format")) != FORMAT:
                raise PodyardError(f"{self._plan} has format {found}; this Podyard reads {FORMAT}")
            return msgspec.convert(fields, ClusterPlan)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except msgspec.DecodeError as error:
            raise PodyardError(f"{self._plan} is damaged: {error}") from None

    def write_plan(self, plan: ClusterPlan) -> None:
        atomic.write(self._plan, msgspec.json.format(msgspec.json.encode(plan)), mode=0o600)

    def url_if_running(self) -> str | None:
        plan = self.read_plan()
        if plan and not self.stopping.exists() and listens(plan.programs["nats"].port):
            return plan.url
        return None


def listens(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((LOOPBACK, port)) == 0
