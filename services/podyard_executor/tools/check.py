"""Loads a job's program as a worker would, on the CPU. Reads the spec on standard input."""

import json
import math
import sys

import jax
import msgspec

from podyard_executor.worker.devices.sharding import explained
from podyard_executor.worker.faults import exit_for
from podyard_executor.worker.forms.base import Plan
from podyard_executor.worker.forms.loading import load_plan
from podyard_executor.worker.restore import check_origin
from podyard_proto.job import JobSpec


def check(spec: JobSpec) -> dict[str, object]:
    try:
        plan = load_plan(spec)
        check_origin(spec, plan)
        facts = plan.check(spec) | _sizes(plan, spec)
    except (Exception, SystemExit) as error:
        return {"ok": False, "message": exit_for(error).detail}
    parameters = sum(math.prod(leaf.shape) for leaf in plan.param_leaves)
    return {"ok": True, "message": "", "parameters": parameters, **facts}


def _sizes(plan: Plan, spec: JobSpec) -> dict[str, object]:
    """Refuses a job that no size in its range suits. Its hosts' devices may not be known yet."""
    if not plan.device_counts:
        return {}
    elastic, resources = spec.elastic, spec.resources
    least = elastic.min_workers if elastic else resources.workers or 1
    most = elastic.max_workers if elastic else least
    each = resources.devices_per_worker
    suits = (
        count == workers * each if each else count % workers == 0
        for count in plan.device_counts
        for workers in range(least, min(most, count) + 1)
    )
    if not resources.topology and not any(suits):
        with explained(plan.device_counts):
            plan.check_devices(least * (each or 1))
    return {"device_counts": plan.device_counts}


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    verdict = check(msgspec.json.decode(sys.stdin.buffer.read(), type=JobSpec))
    print("\n" + json.dumps(verdict))
