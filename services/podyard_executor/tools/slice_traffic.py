"""How many bytes a compiled program hands to the network between slices, read from its HLO text.

The TPU compiler turns whatever crosses slices into a `send` to its host. The CPU compiler knows no
slices, and leaves ordinary collectives; those are counted too, so that devices can be emulated.
"""

import functools
import math
import re
from collections.abc import Sequence

import numpy as np

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) .*\{\n((?: .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r" = (.*?) ([a-z][a-z-]*)\(")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|\S+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_LISTED_GROUPS = re.compile(r"(?:replica_groups|source_target_pairs)=\{([\d,{}]*)\}")
_IOTA_GROUPS = re.compile(r"replica_groups=\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?")
#: As in mesh['slices'=2,'chips'=4] {'chips'}: a group's devices differ only along the named axes.
_MESH_GROUPS = re.compile(r"replica_groups=mesh\[([^\]]*)\] \{((?:'[^']*',?)*)\}")
_COLLECTIVES = "all-to-all", "all-gather", "all-reduce", "reduce-scatter", "collective-permute"


def bytes_between_slices(hlo: str, slice_of: Sequence[int]) -> int:
    """For one device, in one run. `slice_of` has the slice of each device of the program's mesh.

    A loop whose length the compiler does not state counts once.
    """
    if len(set(slice_of)) == 1:
        return 0
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body.splitlines() for _, name, body in found}
    is_for_tpu = "_xla_megascale_transfer_type" in hlo

    @functools.cache
    def total(computation: str) -> int:
        size = 0
        for line in bodies[computation]:
            size += _sent(line) if is_for_tpu else _crossing(line, slice_of)
            called = re.findall(r"[\w.-]+", " ".join(_CALLED.findall(line)))
            trips = int(match[1]) if (match := _TRIPS.search(line)) else 1
            size += trips * max((total(name) for name in called if name in bodies), default=0)
        return size

    return total(next(name for is_entry, name, _ in found if is_entry))


def _sent(line: str) -> int:
    match = _INSTRUCTION.search(line)
    if not match or match[2] != "send" or "_xla_megascale_transfer_type" not in line:
        return 0
    return sum(_sizes(match[1])[:-1])  # The last array is the transfer's handle.


def _crossing(line: str, slice_of: Sequence[int]) -> int:
    match = _INSTRUCTION.search(line)
    if not match or match[2] not in _COLLECTIVES:
        return 0
    size, kind = sum(_sizes(match[1])), match[2]
    for group in _groups(line, len(slice_of)):
        if (slices := len({slice_of[device] for device in group})) > 1:
            # A TPU first does all that it can of these three within each slice.
            shared_by = {
                "all-gather": len(group),
                "all-reduce": len(group) // slices,
                "reduce-scatter": 1 / slices,
            }
            return int(size / shared_by.get(kind, 1))
    return 0


def _groups(line: str, devices: int) -> list[list[int]]:
    """The groups of devices among which a collective runs."""
    if match := _IOTA_GROUPS.search(line):
        shape, sides, order = (_numbers(part or "") for part in match.groups())
        numbers = np.arange(math.prod(sides)).reshape(sides).transpose(order or None)
        groups: list[list[int]] = numbers.reshape(shape).tolist()
        return groups
    if match := _MESH_GROUPS.search(line):
        sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", match[1])}
        along = re.findall(r"'([^']*)'", match[2])
        mesh = np.arange(math.prod(sizes.values())).reshape(list(sizes.values()))
        mesh = np.moveaxis(mesh, [list(sizes).index(name) for name in along], range(len(along)))
        return list(mesh.reshape(math.prod(sizes[name] for name in along), -1).T.tolist())
    if match := _LISTED_GROUPS.search(line):
        return [_numbers(group) for group in match[1].split("}") if group] or [[*range(devices)]]
    raise ValueError(f"cannot tell which devices take part in {line.strip()[:200]}")


def _sizes(shape: str) -> list[int]:
    """The bytes of each array in a shape."""
    return [math.prod(_numbers(dims)) * int(bits or 8) // 8 for bits, dims in _ARRAY.findall(shape)]


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
