"""One view of the files that a job's workers have kept, each in a folder of its own."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import islice

from podyard_proto import limits
from podyard_proto.files import KeptOutputs, OutputFile, OutputList
from podyard_proto.job import JobSpec

#: A file, and the name of the list that has it.
Found = tuple[str, OutputFile]


def folder_of(checkpoint_folder: str, spec: JobSpec, job_id: str) -> str:
    """Where a job's outputs are kept. A folder that a command has named may serve many jobs."""
    is_named = spec.command is not None and checkpoint_folder == spec.checkpoint.dir
    return (
        f"{checkpoint_folder.rstrip('/')}/{f'podyard-outputs/{job_id}' if is_named else 'outputs'}"
    )


def is_plain_path(path: str) -> bool:
    """Whether a path stays inside the folder that it starts from, links aside."""
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


def merge(lists: Mapping[str, OutputList | KeptOutputs]) -> dict[str, Found]:
    """Every version of every file, by the path that a user sees, in order.

    A file has its own path if the workers that last ran agree on it, and is otherwise under
    `rank-N`. Any other version, from a host that left before, is under `generation-G/rank-N`.
    """
    newest = max((one.generation for one in lists.values()), default=0)

    def by_rank(name: str, file: OutputFile) -> str:
        one = lists[name]
        older = f"generation-{one.generation}/" if one.generation < newest else ""
        return f"{older}rank-{one.rank}/{file.path}"

    versions: dict[str, list[Found]] = defaultdict(list)
    for name in sorted(lists, key=lambda name: (-lists[name].generation, lists[name].rank)):
        for file in lists[name].files:
            versions[file.path].append((name, file))

    named: list[tuple[str, Found]] = []
    for path, found in versions.items():
        last = [one for one in found if lists[one[0]].generation == lists[found[0][0]].generation]
        seen = {file.sha256 for _, file in last}
        named += [(path, last[0])] if len(seen) == 1 else [(by_rank(*one), one) for one in last]
        for name, file in found[len(last) :]:
            if file.sha256 not in seen:
                seen.add(file.sha256)
                named.append((by_rank(name, file), (name, file)))
    if _clash([path for path, _ in named]):
        named = [(by_rank(*one), one) for found in versions.values() for one in found]
    return dict(sorted(named, key=lambda item: item[0]))


def _clash(paths: Collection[str]) -> bool:
    """Whether the paths cannot all be files of one folder: one comes twice, or holds another."""
    files = set(paths)
    folders = {path[:at] for path in paths for at, char in enumerate(path) if char == "/"}
    return len(files) < len(paths) or not files.isdisjoint(folders)


def count_listed(paths: Iterable[str]) -> int:
    """How many of these paths, from the first on, a status has room for."""
    count, room = 0, limits.LISTED_OUTPUT_CHARS
    for path in islice(paths, limits.LISTED_OUTPUTS):
        if (room := room - len(path)) < 0:
            break
        count += 1
    return count
