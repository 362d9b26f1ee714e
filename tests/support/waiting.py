import asyncio
import inspect
import time


def wait_until(condition, timeout=60.0, what=None, interval=0.02):
    """Call `condition` until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise _gave_up(condition, timeout, what)
        time.sleep(interval)
    return result


async def eventually(condition, timeout=60.0, what=None, interval=0.02):
    """`wait_until` for async tests; `condition` may be async too."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        if time.monotonic() > deadline:
            raise _gave_up(condition, timeout, what)
        await asyncio.sleep(interval)


def _gave_up(condition, timeout, what):
    return AssertionError(f"waited {timeout:g} s for {what or condition}")
