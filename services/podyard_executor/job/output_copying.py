"""When a job's outputs are copied to storage, and what its heartbeat says of them."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from podyard_executor.processes.process_tree import ProcessSetup
from podyard_executor.workspace.outputs import OutputStore
from podyard_proto.files import KeptOutputs, OutputList
from podyard_proto.hosts import Assignment
from podyard_proto.parsing import InvalidInput
from podyard_shared import outputs, storage
from podyard_shared.masking import masked

#: While a worker runs, its files are copied this often, and for at most this share of the time.
_INTERVAL_S = 300.0
_BUDGET = 0.05
#: How many of the files that are left out the status names.
_NAMED = 5


class OutputKeeper:
    """Keeps one job's outputs from this host: after each worker, and now and then during one."""

    def __init__(self, job: Assignment, changed: Callable[[], None]) -> None:
        self._spec, self._changed = job.spec, changed
        self._folder = outputs.folder_of(job.folder, job.spec, job.job_id)
        self._store: OutputStore | None = None
        self._environment: dict[str, str] = {}
        #: The name of this host's folder, and the rank and generation of its newest worker.
        self._name, self._rank, self._generation = "", 0, 0
        # A copy may take an hour, for which it must not hold one of the loop's few threads.
        self._thread = ThreadPoolExecutor(1)
        self._asked, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()
        self.kept: KeptOutputs | None = None

    @property
    def is_busy(self) -> bool:
        """Whether a copy that `keep` asked for is unfinished."""
        return not self._idle.is_set()

    async def watch(self, setup: ProcessSetup) -> None:
        """Note what the folder holds before any of the job's code has run."""
        spec = self._spec
        # A folder that was not shipped is the user's own, and stays as the job leaves it.
        if self._store is None and spec.max_output_gb and (spec.bundle or not spec.workdir):
            self._environment = dict(setup.environment)
            self._store = await asyncio.get_running_loop().run_in_executor(
                self._thread, OutputStore, setup.workdir, round(spec.max_output_gb * 1e9)
            )

    def note_worker(self, rank: int, generation: int) -> None:
        # No other host had this rank in this generation, so no two ever write to one folder.
        self._name = self._name or f"rank-{rank}" + (f"-g{generation}" if generation > 1 else "")
        self._rank, self._generation = rank, generation

    async def keep(self, wait_s: float | None = None) -> None:
        """Copy what is new. After `wait_s` this returns, and the copy goes on."""
        if self._store and self._name:
            self._idle.clear()
            self._asked.set()
            if wait_s != 0:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._idle.wait(), wait_s)

    async def run(self) -> None:
        pause, loop = _INTERVAL_S, asyncio.get_running_loop()
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._asked.wait(), pause)
                self._asked.clear()
                if self._store and self._name:
                    began = time.monotonic()
                    self.kept = await loop.run_in_executor(self._thread, self._update, self._store)
                    pause = max(_INTERVAL_S, (time.monotonic() - began) / _BUDGET)
                    if not self._asked.is_set():
                        self._idle.set()
                    self._changed()
        finally:
            if self._store:
                self._store.abandon()
            self._thread.shutdown(wait=False)

    def _update(self, store: OutputStore) -> KeptOutputs | None:
        rank, generation = self._rank, self._generation
        try:
            folder = storage.locate(self._folder, self._environment) / self._name
            listed = store.update(folder, rank, generation)
        except (OSError, InvalidInput) as error:
            before = self.kept or KeptOutputs(self._name, rank, generation, ())
            why = f"all that is new, since {self._folder} cannot be written: {error}"
            return replace(before, left_out=masked(why, self._spec.env, self._spec.secrets))
        return self._start_of(listed) if listed else None

    def _start_of(self, listed: OutputList) -> KeptOutputs:
        names = self._spec.secrets
        secrets = {name: self._spec.env.get(name, "") for name in names}
        shown = listed.files[: outputs.count_listed(file.path for file in listed.files)]
        left_out = ", ".join(listed.left_out[:_NAMED])
        if len(listed.left_out) > _NAMED:
            left_out += ", and more, which `podyard fetch` names"
        return KeptOutputs(
            self._name,
            listed.rank,
            listed.generation,
            tuple(replace(file, path=masked(file.path, secrets, names)) for file in shown),
            len(shown) < len(listed.files),
            masked(left_out, self._spec.env, names),
        )
