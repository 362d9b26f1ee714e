"""Loads a job's program as a worker would, on the CPU. Reads the spec on standard input."""

import json
import math
import sys

import jax
import msgspec

from podyard_executor.worker.faults import exit_for
from podyard_executor.worker.loading import load_plan
from podyard_proto.job import JobSpec


def check(spec: JobSpec) -> dict[str, object]:
    try:
        plan = load_plan(spec)
        facts = plan.check(spec)
    except (Exception, SystemExit) as error:
        return {"ok": False, "message": exit_for(error).detail}
    parameters = sum(math.prod(leaf.shape) for leaf in plan.param_leaves)
    return {"ok": True, "message": "", "parameters": parameters, **facts}


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    verdict = check(msgspec.json.decode(sys.stdin.buffer.read(), type=JobSpec))
    print("\n" + json.dumps(verdict))
