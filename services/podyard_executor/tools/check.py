"""For `podyard check`: loads a job's program as a worker would, on the CPU."""

import math

import jax

from podyard_executor.common.tool_messages import ProgramRefused, ProgramReport
from podyard_executor.tools import request_loop
from podyard_executor.worker.devices.sharding import listing_device_counts
from podyard_executor.worker.exit_reasons import exit_for
from podyard_executor.worker.forms.base import Plan
from podyard_executor.worker.forms.program_import import load_plan
from podyard_executor.worker.restore import check_origin
from podyard_proto.job import JobSpec


def check(spec: JobSpec) -> ProgramReport | ProgramRefused:
    try:
        plan = load_plan(spec)
        check_origin(spec, plan)
        details = plan.check(spec)
        _require_a_usable_size(plan, spec)
    except (Exception, SystemExit) as error:
        return ProgramRefused(exit_for(error).detail)
    return ProgramReport(count_parameters(plan), details, tuple(plan.device_counts))


def count_parameters(plan: Plan) -> int:
    return sum(math.prod(leaf.shape) for leaf in plan.param_leaves)


def _require_a_usable_size(plan: Plan, spec: JobSpec) -> None:
    """Raises `InvalidInput` if the program can run on no number of workers that the job allows.

    Unless the job says how many devices a worker has, any number is taken to be possible.
    """
    if not plan.device_counts:
        return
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
        with listing_device_counts(plan.device_counts):
            plan.check_devices(least * (each or 1))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    request_loop.serve(JobSpec, check)
