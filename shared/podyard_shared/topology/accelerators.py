"""What is known of each accelerator: its speed, its names and, for a TPU, its legal shapes.

Shapes count chips, and always have three sides here; a 2D shape's third is 1.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from math import prod

from podyard_proto.parsing import InvalidInput, suggest

Sides = tuple[int, int, int]
Wrap = tuple[bool, bool, bool]

#: The chips of one host, in every slice of several hosts.
HOST_BLOCK: Sides = (2, 2, 1)
#: How libtpu is told of a process's chips, by their number.
CHIP_BOUNDS: dict[int, Sides] = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}

_CUBE_SIDE = 4
_BELOW_A_CUBE = "2x2x1 2x2x2 2x2x4 2x4x4"
_LITE_SHAPES = "1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16"


@dataclass(frozen=True)
class Tpu:
    """One generation of TPU: its names, its legal shapes, and the speed of one chip."""

    kind: str
    #: The values of JAX's `device_kind`. Match them whole: "TPU v5" begins "TPU v5 lite".
    device_names: tuple[str, ...]
    #: An accelerator type is this prefix and a count: of cores on some, of chips on others.
    prefix: str
    counted_per_chip: int
    devices_per_chip: int
    tflops: float
    memory_gb: float
    #: The speed of one link in one direction, in gigabits a second.
    link_gbps: float
    #: The legal shapes that are not made of 4x4x4 cubes, and the most cubes in one that is.
    listed_shapes: str
    cubes: int = 0
    #: In 2D, the length at which an axis closes into a ring.
    wraps_at: int | None = None
    multi_slice: bool = True
    #: The numbers of chips that a host can have, and that a job can take of one.
    host_chips: tuple[int, ...] = (4,)
    parts: tuple[int, ...] = (1, 2)

    @cached_property
    def shapes(self) -> tuple[Sides, ...]:
        """Every legal shape, by size, and the most compact of a size first."""
        cubes = [
            (a * _CUBE_SIDE, b * _CUBE_SIDE, c * _CUBE_SIDE)
            for a in range(1, self.cubes + 1)
            for b in range(a, self.cubes // a + 1)
            for c in range(b, self.cubes // (a * b) + 1)
        ]
        listed = map(parse_shape, self.listed_shapes.split())
        return tuple(sorted([*listed, *cubes], key=lambda shape: (prod(shape), sum(shape))))

    def legal(self, text: str) -> Sides | None:
        """The shape that `text` stands for. Cubes may lie along any axis; the rest have one way."""
        sides = parse_shape(text)
        if text.count("x") != (2 if self.cubes else 1):
            return None
        shape = self._by_sides.get(tuple(sorted(sides)))
        return sides if shape and self.is_cubes(shape) else shape

    @cached_property
    def _by_sides(self) -> dict[tuple[int, ...], Sides]:
        parts = (CHIP_BOUNDS[chips] for chips in self.parts)
        return {tuple(sorted(shape)): shape for shape in (*self.shapes, *parts)}

    def is_cubes(self, shape: Sides) -> bool:
        return self.cubes > 0 and all(side % _CUBE_SIDE == 0 for side in shape)

    def wrap(self, shape: Sides) -> Wrap:
        """The axes that close into rings, in a pod of this shape."""
        x, y, z = (self.is_cubes(shape) or side == self.wraps_at for side in shape)
        return x, y, z

    def accelerator_type(self, shape: Sides) -> str:
        return f"{self.prefix}-{prod(shape) * self.counted_per_chip}"

    def format(self, shape: Sides) -> str:
        return "x".join(map(str, shape if self.cubes else shape[:2]))

    def shapes_in_words(self) -> str:
        cubes = f", or sides that are multiples of 4, up to {self.cubes * _CUBE_SIDE**3} chips"
        return ", ".join(self.listed_shapes.split()) + (cubes if self.cubes else "")


@dataclass(frozen=True)
class Gpu:
    """One model of GPU, with its maker's figures. A topology file can give a host's own."""

    kind: str
    tflops: float
    link_gbps: float


# fmt: off
TPUS = {tpu.kind: tpu for tpu in (
    Tpu("v2", ("TPU v2",), "v2", 2, 2, 46, 16, 496, "2x2 4x4 8x8 8x16 16x16", multi_slice=False),
    Tpu("v3", ("TPU v3",), "v3", 2, 2, 140, 32, 800, "2x2 4x4 4x8 8x8 8x16 16x16 16x32 32x32",
        multi_slice=False),
    Tpu("v4", ("TPU v4",), "v4", 2, 1, 275, 32, 360, _BELOW_A_CUBE, cubes=64),
    # The chips of an 8-chip v5e host are numbered so that neither half is a box.
    Tpu("v5e", ("TPU v5 lite", "TPU v5e"), "v5litepod", 1, 1, 197, 16, 360, _LITE_SHAPES,
        wraps_at=16, host_chips=(1, 4, 8)),
    Tpu("v5p", ("TPU v5", "TPU v5p"), "v5p", 2, 1, 459, 95, 720, _BELOW_A_CUBE, cubes=140),
    Tpu("v6e", ("TPU v6 lite", "TPU v6e"), "v6e", 1, 1, 918, 32, 720, _LITE_SHAPES,
        wraps_at=16, host_chips=(1, 4, 8), parts=(1, 2, 4)),
    Tpu("v7x", ("TPU7x",), "tpu7x", 2, 2, 2307, 192, 800, f"1x1x1 {_BELOW_A_CUBE}", cubes=144,
        host_chips=(1, 4)),
)}
GPUS = {gpu.kind: gpu for gpu in (
    Gpu("t4", 65, 0), Gpu("l4", 121, 0), Gpu("a10", 125, 0), Gpu("l40s", 362, 0),
    Gpu("v100", 125, 200), Gpu("a100", 312, 200), Gpu("h100", 989, 200), Gpu("h200", 989, 200),
    Gpu("b200", 2250, 400),
)}
# fmt: on
KINDS = ("cpu", "gpu", *TPUS, *GPUS)

_ALIASES = {
    alias.lower(): tpu.kind for tpu in TPUS.values() for alias in (tpu.prefix, *tpu.device_names)
}


def canonical_kind(name: str) -> str:
    """Gives "v5e" for "V5e", "v5litepod" or "TPU v5 lite"; an unknown kind, in lower case."""
    name = name.strip().lower()
    return _ALIASES.get(name, name)


def parse_shape(text: str) -> Sides:
    x, y, z, *_ = *map(int, text.split("x")), 1
    return x, y, z


def parse_slice(name: str) -> tuple[Tpu, Sides]:
    """The TPU and shape of a name such as "v5p-4x4x16", or "v5p-128" for its usual shape."""
    found = re.fullmatch(r"(\w+)[-:](\d{1,5}(?:x\d{1,4}){0,2})", name.strip().lower())
    if not found:
        raise InvalidInput(f"{name[:80]!r} is not a TPU type, such as v5e-16 or v4-4x4x8")
    tpu, size = TPUS.get(canonical_kind(found[1])), found[2]
    if tpu is None:
        raise InvalidInput(f"unknown TPU generation {found[1][:80]!r}; {suggest(found[1], TPUS)}")
    if "x" in size:
        if shape := tpu.legal(size):
            return tpu, shape
        raise InvalidInput(f"{tpu.kind} has no shape {size}; it has {tpu.shapes_in_words()}")
    counts = {prod(shape) * tpu.counted_per_chip: shape for shape in reversed(tpu.shapes)}
    if int(size) in counts:
        return tpu, counts[int(size)]
    nearest = sorted(sorted(counts, key=lambda count: abs(count - int(size)))[:2])
    unit = "chips" if tpu.counted_per_chip == 1 else "cores, two to a chip"
    raise InvalidInput(
        f"there is no {name}: the number counts {unit}, and the nearest are "
        + " and ".join(f"{tpu.kind}-{count}" for count in nearest)
    )
