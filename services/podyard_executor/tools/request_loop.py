"""A tool's main loop: the other end of `processes.tool_process.ToolProcess`."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from podyard_executor.processes import warden
from podyard_executor.processes.tool_process import ANSWER_MARK

Question = TypeVar("Question")


def serve(question_type: type[Question] | Any, answer: Callable[[Question], object]) -> None:
    """Answers each line of JSON on standard input with one on standard output, until input ends."""
    warden.die_with_parent()
    # A user's program may read standard input or redirect standard output, so we use copies.
    with open(os.dup(0), "rb") as questions, open(os.dup(1), "wb") as answers:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        try:
            for line in questions:
                found = answer(msgspec.json.decode(line, type=question_type))
                # Unlike msgspec's, this encoder keeps a reading that is NaN a number.
                text = json.dumps(msgspec.to_builtins(found))
                answers.write(b"\n" + ANSWER_MARK + text.encode() + b"\n")
                answers.flush()
        except Exception as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
            os._exit(1)  # A normal exit would wait for JAX's peers.
