"""The environment variables that Podyard sets for a job's processes.

Those that choose devices come from `hardware`, and those that `podyard.job()` reads from
`podyard_shared.current_job`.
"""

import functools
import importlib.util
import os
import re
from collections.abc import Mapping
from pathlib import Path

from podyard_executor.processes.process_tree import job_environment
from podyard_proto.hosts import Assignment, Generation
from podyard_proto.inventory import HostInfo
from podyard_shared import storage
from podyard_shared.addresses import host_and_port

#: With a random seed, each process would go through a set of strings in another order.
FIXED_HASH_SEED = {"PYTHONHASHSEED": "0"}


def of_job(job: Assignment, host: HostInfo, root: Path) -> dict[str, str]:
    """The whole environment of a job on a host whose executor keeps its files in `root`."""
    folder = job.folder if storage.is_url(job.folder) else str(storage.locate(job.folder))
    own = {"PODYARD_JOB_ID": job.job_id} | of_host(host.name, host.address, folder)
    if job.spec.command:
        own["PODYARD_PATH"] = _podyard_path()
    local_paths = f"^(.*/site-packages|{re.escape(os.path.realpath(root))})/"
    defaults = FIXED_HASH_SEED | {
        # JAX 0.12's collectives hang on CPU if the paths in the ranks' programs differ.
        "JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX": local_paths,
        # Arrow's allocator would start a thread as it is imported, and a template must have none.
        "JE_ARROW_MALLOC_CONF": "background_thread:false",
    }
    return job_environment(os.environ, defaults | job.spec.env | own)


def of_host(name: str, address: str, checkpoint_folder: str) -> dict[str, str]:
    """The variables that tell a job where it runs, and where it saves."""
    return {
        "PODYARD_HOST": name,
        "PODYARD_ADDRESS": address,
        "PODYARD_CHECKPOINT_DIR": checkpoint_folder,
    }


def of_rank(generation: int, rank: int, workers: int, coordinator: str) -> dict[str, str]:
    """The variables that tell a worker its rank, and where to meet the others."""
    return {
        "PODYARD_GENERATION": str(generation),
        "PODYARD_RANK": str(rank),
        "PODYARD_WORLD_SIZE": str(workers),
        "JAX_COORDINATOR_ADDRESS": coordinator,
        # JAX would listen on every interface.
        "JAX_COORDINATOR_BIND_ADDRESS": coordinator,
    }


def gang_variables(generation: Generation, rank: int) -> dict[str, str | None]:
    """`of_rank` for a member of a generation, whose rank 0 is the coordinator."""
    coordinator = host_and_port(generation.members[0].peer.address, generation.coordinator_port)
    return {**of_rank(generation.number, rank, len(generation.members), coordinator)}


def override_warning(given: Mapping[str, str], actual: Mapping[str, str | None]) -> str:
    """Names the variables of a job's `env` that its worker does not get; empty if it gets all.

    A list that Podyard has only added to, such as PATH, does not count.
    """

    def items(value: str | None) -> set[str]:
        return set(re.split(r"[:,\s]+", value or "")) - {""}

    def is_kept(name: str) -> bool:
        is_list = name.upper().endswith(("PATH", "_PROXY", "_FLAGS", "_ARGS"))
        value = actual.get(name)
        return value == given[name] or (is_list and items(given[name]) <= items(value))

    lost = ", ".join(name for name in sorted(given) if not is_kept(name))
    return lost and (
        f"Podyard overrides {lost} of [env], since it sets each worker's devices, rank and folders"
    )


@functools.cache
def _podyard_path() -> str:
    """Where a command whose Python lacks Podyard finds the host's; see `boot/sitecustomize.py`."""
    names = "podyard", "podyard_executor", "podyard_shared", "podyard_proto", "msgspec"
    specs = filter(None, map(importlib.util.find_spec, names))
    return os.pathsep.join(dict.fromkeys(str(Path(spec.origin or "").parents[1]) for spec in specs))
