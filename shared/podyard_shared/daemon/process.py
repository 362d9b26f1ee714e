"""How a long-running Podyard process starts and ends."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine

from podyard_proto.parsing import InvalidInput
from podyard_proto.records import UnreadableLog
from podyard_shared import bus
from podyard_shared.bus.eventlog import Fenced
from podyard_shared.daemon import logs

log = logging.getLogger(__name__)

#: How long a process that has just started waits for the bus.
CONNECT_TIMEOUT_S = 60.0


def main(name: str, body: Callable[[], Coroutine[object, object, None]]) -> int:
    """Run `body` with structured logs, and turn its end into an exit code."""
    logs.configure(name)
    try:
        asyncio.run(body())
    except InvalidInput as error:
        log.error(str(error))
        return 2
    except (bus.Unreachable, Fenced, UnreadableLog) as error:
        log.error(str(error))
        return 1
    except Exception:
        log.exception("crashed")
        return 1
    log.info("stopped")
    return 0


async def until_signalled(work: Coroutine[object, object, object]) -> None:
    """Run `work` until SIGTERM or SIGINT cancels it."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await race(work, stop.wait())


async def race(*work: Coroutine[object, object, object]) -> None:
    """Run all until the first returns or raises, then cancel the rest."""
    tasks = [asyncio.create_task(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
    finally:
        await bus.cancel(*tasks)
    for task in done:
        task.result()
