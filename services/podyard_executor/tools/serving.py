"""The other end of `hardware.children.Child`."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from podyard_executor.processes import warden


def serve(answer: Callable[[Any], object]) -> None:
    warden.die_with_parent()
    try:
        for line in sys.stdin:
            print("\n" + json.dumps({"answer": answer(json.loads(line))}), flush=True)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", flush=True)
        os._exit(1)  # A normal exit would wait for JAX's peers.
