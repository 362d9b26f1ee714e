"""Writing a script's snapshot to storage, for a job that has no script running."""

import collections
from pathlib import Path

import msgspec

from podyard_executor.common import script_files
from podyard_executor.common.protocol import Context, WriteStep
from podyard_executor.processes.pipes import Pipes
from podyard_executor.processes.process_tree import ProcessSetup, ProcessTree, exit_by_code
from podyard_proto.hosts import Save
from podyard_shared import atomic

_MODULE = "podyard_executor.worker.script.writing"


async def write_step(context: Context, setup: ProcessSetup, save: Save) -> str:
    """Returns the folder of the step, which only the snapshot knows. Raises `OSError`.

    The write has no deadline of its own: membership stops waiting for it in the end.
    """
    assert save.cut is not None
    request = Path(context.executables).with_name("write-step.json")
    request.parent.mkdir(parents=True, exist_ok=True)
    atomic.write(request, msgspec.json.encode(WriteStep(context, save.step, save.cut)), mode=0o600)
    last = {stream: collections.deque([""], maxlen=1) for stream in ("stdout", "stderr")}
    pipes = Pipes(lambda text, stream: last[stream].append(text))
    without_devices = ProcessSetup(setup.workdir, script_files.without_devices(setup.environment))
    command = setup.python, "-P", "-m", _MODULE, str(request)
    process = await ProcessTree.start(command, without_devices, pipes, context.slots)
    try:
        code = await process.exit_code()
    finally:
        process.kill()
        await pipes.drain()
        request.unlink(missing_ok=True)
    if code:
        raise OSError(last["stderr"][0][:300] or f"its writer {exit_by_code(code).detail}")
    return last["stdout"][0]
