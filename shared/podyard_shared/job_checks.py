"""The reasons to refuse a job that hold on any cluster. The scheduler and `check` share them."""

import msgspec

from podyard_proto import limits
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.fleet import Need
from podyard_shared.job_ids import is_job_id


def check_spec(spec: JobSpec) -> None:
    """Raise `InvalidInput` if no cluster would take the job."""
    if _nests_too_deeply(spec.params):
        raise InvalidInput(f"params: the values are nested more than {limits.PARAMS_DEPTH} deep")
    # A spec can be larger than the request that brought it: 1e9 is stored as 1000000000.0.
    check_size(len(msgspec.json.encode(spec)))
    if spec.workdir and not spec.bundle and not spec.workdir.startswith("/"):
        raise InvalidInput(
            f"workdir: with no bundle it must be an absolute path on the hosts, "
            f"not {spec.workdir[:80]!r}"
        )
    if spec.project and spec.all_requirements:
        raise InvalidInput("give `project` or `requirements`, not both; `uv add` adds to a project")
    if missing := [name for name in spec.secrets if not spec.env.get(name)]:
        raise InvalidInput(f"secrets: `env` has no value for {missing[0]}")
    if refusal := Need.of(spec).refusal():
        raise InvalidInput(f"resources: {refusal}")
    for other in spec.after:
        if not is_job_id(other):
            raise InvalidInput(f"after: there is no job {other}; an id looks like j-4f2a91c07b")


def check_size(size: int) -> None:
    """Raise `InvalidInput` if a job of this many bytes, as JSON, does not fit in a request."""
    if size > limits.REQUEST_BYTES:
        raise InvalidInput(
            f"the job is too large: {size:,} bytes, of {limits.REQUEST_BYTES:,}; "
            "put large values in a file in its folder"
        )


def _nests_too_deeply(params: object) -> bool:
    """Whether a service might run out of stack on these values, which it reads recursively."""
    level = [params]
    for _ in range(limits.PARAMS_DEPTH):
        level = [
            item
            for value in level
            if isinstance(value, dict | list | tuple)
            for item in (value.values() if isinstance(value, dict) else value)
        ]
        if not level:
            return False
    return any(isinstance(value, dict | list | tuple) for value in level)
