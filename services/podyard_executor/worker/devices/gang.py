"""One generation's workers, joined by `jax.distributed`."""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Iterator

import jax

from podyard_executor.worker.devices import jax_internals
from podyard_executor.worker.exit_reasons import WorkerFault
from podyard_proto.hosts import Generation, Peer

_JOIN_TIMEOUT_S = 300
#: JAX needs some limit on a wait. It can be this long because membership detects hangs.
_WAIT_MS = 24 * 3600 * 1000


@contextlib.contextmanager
def _coordinating() -> Iterator[None]:
    """Wraps a call to the gang's coordination service, in which no error is the user's."""
    try:
        yield
    except (RuntimeError, ValueError, OSError) as error:
        raise WorkerFault("collective", str(error).partition("\n")[0]) from error


class Gang:
    """This worker's view of its generation: its rank, its peers and everybody's devices.

    Making one joins the other workers and opens the devices, which a process can do only once.
    The workers also share a small key-value store, which lasts as long as the generation.
    """

    def __init__(self, generation: Generation, rank: int) -> None:
        self.rank = rank
        self.peers: list[Peer] = [member.peer for member in generation.members]
        self.members = generation.members
        self.size = len(self.peers)
        os.environ.setdefault("PJRT_NPROC", str(generation.threads or os.cpu_count()))
        # JAX read its variables when the template imported it, before this worker's were set.
        jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
        jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 1)))
        if os.environ["JAX_PLATFORMS"] == "cpu":
            jax_internals.skip_plugins()
        # Podyard handles SIGTERM and caches executables itself.
        jax.config.update("jax_enable_preemption_service", False)
        jax.config.update("jax_enable_compilation_cache", False)
        if self.size > 1:
            with _coordinating():
                self._join(generation.coordinator_port)
        try:
            #: All workers' devices, in the order in which they take partitions. That is by process
            #: index, which on a TPU is not the rank.
            self.devices: list[jax.Device] = sorted(
                jax.devices(), key=lambda d: (d.process_index, d.id)
            )
        except RuntimeError as error:
            raise WorkerFault("device", f"cannot open the devices: {error}") from error
        #: This worker's own devices, in the same order.
        self.local = [d for d in self.devices if d.process_index == jax.process_index()]

    def _join(self, port: int) -> None:
        address = self.peers[0].address
        # Calling before rank 0 listens would cost a second of gRPC's back-off.
        deadline = time.monotonic() + _JOIN_TIMEOUT_S
        while self.rank and not _listens(address, port) and time.monotonic() < deadline:
            time.sleep(0.003)
        jax.distributed.initialize(
            os.environ["JAX_COORDINATOR_ADDRESS"],
            self.size,
            self.rank,
            cluster_detection_method="deactivate",
            initialization_timeout=_JOIN_TIMEOUT_S,
        )

    @functools.cached_property
    def ranks(self) -> dict[int, int]:
        """The rank for each process index of JAX. They differ on a TPU, where libtpu chooses."""
        if self.local[0].platform != "tpu" or self.size == 1:
            return {rank: rank for rank in range(self.size)}
        self.set_key(f"ranks/{jax.process_index()}", str(self.rank))
        return {process: int(self.wait_for_key(f"ranks/{process}")) for process in range(self.size)}

    @property
    def _store(self) -> jax_internals.CoordinationClient:
        return jax_internals.coordination_client()

    def barrier(self, name: str, timeout_ms: int = _WAIT_MS) -> None:
        """Waits until every worker has reached the barrier of this name."""
        if self.size > 1:
            with _coordinating():
                self._store.wait_at_barrier(f"podyard/{name}", timeout_ms)

    def set_key(self, key: str, value: str = "yes") -> None:
        """Sets a key in the shared store. A worker that is alone has no store, and skips it."""
        if self.size > 1:
            with _coordinating():
                self._store.key_value_set(f"podyard/{key}", value, allow_overwrite=True)

    def wait_for_key(self, key: str) -> str:
        """Waits until some worker has set `key`, and returns its value."""
        with _coordinating():
            return self._store.blocking_key_value_get(f"podyard/{key}", _WAIT_MS)

    def values_under(self, folder: str) -> list[str]:
        """The values of the keys that have been set so far under `folder/`."""
        with _coordinating():
            return [value for _, value in self._store.key_value_dir_get(f"podyard/{folder}")]

    def delete_key(self, key: str) -> None:
        """Removes a key from the shared store."""
        with _coordinating():
            self._store.key_value_delete(f"podyard/{key}")


class SingleProcessGang(Gang):
    """A gang of this process and whatever devices it has, outside any generation."""

    def __init__(self) -> None:
        self.rank, self.size, self.peers, self.members = 0, 1, [], ()
        self.devices = self.local = jax.devices()


def _listens(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), timeout=1).close()
    except OSError:
        return False
    return True
