"""What a job that is a command has on a host, apart from what every job has."""

import asyncio
import shutil
from collections.abc import Callable, Mapping

from podyard_executor.common import script_files
from podyard_executor.common.protocol import Context, Launch, StepStored, WorkerProgress
from podyard_executor.job.commands.command_worker import CommandWorker, ScriptServices
from podyard_executor.job.commands.fast_restart import ScriptTemplate, cache_folder
from podyard_executor.job.commands.script_saver import write_step
from podyard_executor.job.saver import Saver
from podyard_executor.processes.process_tree import ProcessSetup
from podyard_executor.workspace.preparation import Workspace
from podyard_proto.hosts import Checkpoint, Exit, Save

_CACHE_VARIABLE = "JAX_COMPILATION_CACHE_DIR"


class CommandHosting:
    """Runs a command's workers, one generation after another, and keeps what they share."""

    def __init__(
        self,
        context: Context,
        workspace: Workspace,
        saver: Saver,
        open_slots: Callable[[], Context],
        on_progress: Callable[[WorkerProgress], None],
        changed: Callable[[], None],
    ) -> None:
        """Most commands need no slots, so they are opened only when a script attaches."""
        self._context, self._workspace, self._saver = context, workspace, saver
        self._open_slots, self._on_progress, self._changed = open_slots, on_progress, changed
        self.template = ScriptTemplate(context.spec.command or (), workspace.executables)
        self._notes = workspace.folder / "notes"
        self._size = 0
        saver.write_for_script = self._write_step

    @property
    def warden_pid(self) -> int | None:
        return self.template.warden_pid

    async def close(self) -> None:
        await self.template.close()

    def warnings(self) -> dict[str, str]:
        """For the job's status, by topic."""
        found = {"fork": self.template.warning} if self.template.warning else {}
        is_alone = self._size > 1 and (self._notes / script_files.ALONE_FILE).exists()
        if is_alone and not (self._notes / script_files.JOINED_FILE).exists():
            found["alone"] = (
                f"its {self._size} workers each ran as JAX process 0 of 1, and so share no work; "
                "to join them, call jax.distributed.initialize() before using any device"
            )
        return found

    async def run(
        self, worker: CommandWorker, setup: ProcessSetup, variables: Mapping[str, str | None]
    ) -> Exit:
        generation, saver = worker.generation, self._saver
        own = await asyncio.to_thread(self._prepare_folders, worker, setup)
        self._size = len(generation.members)

        def on_progress(update: WorkerProgress) -> None:
            self._on_progress(update)
            if update.steps_taken:
                self.template.warm(self._context, setup)

        def on_stored(stored: StepStored) -> None:
            saver.written.append(Checkpoint(stored.step, generation.number, stored.path))
            self._changed()

        services = ScriptServices(
            self._open_slots,
            lambda: Launch(generation, worker.rank, {}, tuple(saver.in_use), 0),
            on_progress,
            on_stored,
        )
        return await worker.run(setup, {**variables, **own}, services, self.template, self._context)

    async def _write_step(self, save: Save) -> str:
        # A keeper has neither the job's code nor its packages, and writes with the host's Orbax.
        workspace = self._workspace
        setup = workspace.setup or ProcessSetup(workspace.folder, workspace.environment)
        return await write_step(self._open_slots(), setup, save)

    def _prepare_folders(self, worker: CommandWorker, setup: ProcessSetup) -> dict[str, str]:
        """Returns the variables that name them."""
        shutil.rmtree(self._notes, ignore_errors=True)
        self._notes.mkdir(parents=True, exist_ok=True)
        own = {script_files.NOTES_VARIABLE: str(self._notes)}
        if _CACHE_VARIABLE not in setup.environment:
            own[_CACHE_VARIABLE] = cache_folder(self._workspace.executables, worker.generation)
        return own
