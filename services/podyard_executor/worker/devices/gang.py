"""One generation's workers, joined by `jax.distributed`."""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import distributed

from podyard_executor.worker.faults import Fault
from podyard_proto.hosts import Generation, Peer

_JOIN_S = 300
#: Membership watches for hangs; this only keeps a wait from being endless.
_WAIT_MS = 24 * 3600 * 1000


@contextlib.contextmanager
def collective() -> Iterator[None]:
    """What goes wrong in here is a peer's doing, and never the user's error."""
    try:
        yield
    except (RuntimeError, ValueError, OSError) as error:
        # A `Step` runs the user's code in here too, callbacks and all.
        if "RESOURCE_EXHAUSTED" in str(error) or "Traceback" in str(error):
            raise
        raise Fault("collective", str(error).partition("\n")[0]) from error


class Gang:
    def __init__(self, generation: Generation, rank: int) -> None:
        self.rank = rank
        self.peers: list[Peer] = [member.peer for member in generation.members]
        self.members = generation.members
        self.size = len(self.peers)
        os.environ.setdefault("PJRT_NPROC", str(generation.threads or os.cpu_count()))
        # JAX read these when the template imported it.
        jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
        jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 1)))
        # SIGTERM is ours, and we keep executables ourselves.
        jax.config.update("jax_enable_preemption_service", False)
        jax.config.update("jax_enable_compilation_cache", False)
        if self.size > 1:
            with collective():
                self._join(generation.coordinator_port)
        try:
            #: In the order in which they are dealt partitions. On TPU that is not by rank.
            self.devices: list[Any] = sorted(jax.devices(), key=lambda d: (d.process_index, d.id))
        except RuntimeError as error:
            raise Fault("device", f"cannot open the devices: {error}") from error
        self.local = [d for d in self.devices if d.process_index == jax.process_index()]

    def _join(self, port: int) -> None:
        address = self.peers[0].address
        # Calling before rank 0 listens would cost a second of gRPC's back-off.
        deadline = time.monotonic() + _JOIN_S
        while self.rank and not _listens(address, port) and time.monotonic() < deadline:
            time.sleep(0.003)
        jax.distributed.initialize(
            os.environ["JAX_COORDINATOR_ADDRESS"],
            self.size,
            self.rank,
            cluster_detection_method="deactivate",
            initialization_timeout=_JOIN_S,
        )

    @functools.cached_property
    def ranks(self) -> dict[int, int]:
        """The rank of each of JAX's processes, which a TPU numbers in its own way."""
        if self.local[0].platform != "tpu" or self.size == 1:
            return {rank: rank for rank in range(self.size)}
        self.tell(f"ranks/{jax.process_index()}", str(self.rank))
        return {process: int(self.hear(f"ranks/{process}")) for process in range(self.size)}

    @property
    def _store(self) -> Any:
        return distributed.global_state.client

    def barrier(self, name: str, timeout_ms: int = _WAIT_MS) -> None:
        if self.size > 1:
            with collective():
                self._store.wait_at_barrier(f"podyard/{name}", timeout_ms)

    def tell(self, key: str, value: str = "yes") -> None:
        if self.size > 1:
            with collective():
                self._store.key_value_set(f"podyard/{key}", value, allow_overwrite=True)

    def hear(self, key: str) -> str:
        """Wait until a worker has told `key`."""
        with collective():
            return str(self._store.blocking_key_value_get(f"podyard/{key}", _WAIT_MS))

    def told(self, folder: str) -> list[str]:
        """What has been told so far under `folder/`."""
        with collective():
            return [value for _, value in self._store.key_value_dir_get(f"podyard/{folder}")]

    def forget(self, key: str) -> None:
        with collective():
            self._store.key_value_delete(f"podyard/{key}")


class Alone(Gang):
    """This process and whatever devices it has, outside any generation."""

    def __init__(self) -> None:
        self.rank, self.size, self.peers, self.members = 0, 1, [], ()
        self.devices = self.local = jax.devices()


def _listens(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), timeout=1).close()
    except OSError:
        return False
    return True
