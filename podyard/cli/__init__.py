"""The `podyard` command.

Each module of `commands` is one command: its function `command` takes the flags, may be a
coroutine, and returns the exit code or `None`. Only the module that is asked for is imported.
`help_groups` says under which heading of `--help` each command stands.

The modules beside it are what commands share. `options` has common flags, and `output` prints.
`describe` and `event_summaries` put statuses and events into words, `progress_display` shows a
running job, `top_state` gathers what `top` shows, and `drawing` draws it.
"""

import asyncio
import contextlib
import inspect
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module

from cyclopts import App, CycloptsError, Parameter

import podyard
from podyard.cli import commands, help_groups
from podyard.cli.output import BAD_INPUT, FAILED, INTERRUPTED, TIMED_OUT, note, print_json
from podyard.errors import PodyardError
from podyard_proto.parsing import InvalidInput, suggest


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    # What goes wrong on the bus reaches the user as one error, not as a library's warnings.
    logging.lastResort = logging.NullHandler()
    try:
        code = _dispatch(_command_first(words))
        sys.stdout.flush()
        return code
    except (InvalidInput, CycloptsError) as error:
        return _fail(words, error, "invalid", BAD_INPUT)
    except PodyardError as error:
        return _fail(words, error, error.code, FAILED)
    except TimeoutError as error:
        return _fail(words, error, "timeout", TIMED_OUT)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As in `podyard logs JOB | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail(words, error, "unavailable", FAILED)


def command_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(commands.__path__)]


def build_app(names: Sequence[str] = ()) -> App:
    """The command line's parser, with only the named commands, or with all of them."""
    app = App(
        name="podyard",
        help="Elastic JAX training on shared TPU, GPU and CPU hosts.",
        version=lambda: str(podyard.__version__),
        group_commands=help_groups.OTHER,
        default_parameter=Parameter(negative_iterable=(), negative_none=()),
    )
    with _without_websockets():
        for name in names or command_names():
            app.command(import_module(f"{commands.__name__}.{name}").command, name=name)
            app[name].group, app[name].sort_key = help_groups.place_of(name)
    return app


def _dispatch(words: list[str]) -> int:
    names = command_names()
    if words and not words[0].startswith("-") and words[0] not in names:
        raise InvalidInput(f"unknown command {words[0]!r}; {suggest(words[0], names)}")
    app = build_app(words[:1] if words and words[0] in names else ())
    function, bound, unparsed = app.parse_args(words, print_error=False, exit_on_error=False)
    # The parser alone cannot tell `run -- FILE`, a command, from `run FILE`.
    extra = {"after_dashes": tuple(_split(words)[1])} if "after_dashes" in unparsed else {}
    result = function(*bound.args, **bound.kwargs, **extra)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    return int(result or 0)


@contextlib.contextmanager
def _without_websockets() -> Iterator[None]:
    """nats-py imports aiohttp if it can, for a transport that we never use.

    That is a third of a command's start-up time, so aiohttp is hidden while nats-py loads.
    """
    if hide := "aiohttp" not in sys.modules:
        sys.modules["aiohttp"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hide:
            del sys.modules["aiohttp"]


def _command_first(words: list[str]) -> list[str]:
    """`--url` and `--json` may also come before the command."""
    at = 0
    while at < len(words) and words[at].partition("=")[0] in ("--url", "--json"):
        at += 2 if words[at] == "--url" else 1
    return words[at : at + 1] + words[:at] + words[at + 1 :]


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our own words, and those after `--`."""
    at = words.index("--") if "--" in words else len(words)
    return words[:at], words[at + 1 :]


def _fail(words: list[str], error: Exception, code: str, exit_code: int) -> int:
    if "--json" in _split(words)[0]:
        print_json({"error": str(error), "code": code})
    note(f"podyard: {error}")
    return exit_code
