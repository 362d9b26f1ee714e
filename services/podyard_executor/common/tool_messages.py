"""The questions that the tools in `podyard_executor.tools` are asked, and their answers.

They stand here because those who ask must not import the tools, which load JAX or libtpu.
"""

from msgspec import Struct

from podyard_proto.job import JobSpec


class CompileFor(Struct, frozen=True):
    """Asks `tpu_compile` to compile a job for `slices` slices of the type `target`, as v5e-16."""

    spec: JobSpec
    target: str
    slices: int


class CompileReport(Struct, frozen=True):
    """The memory that a job takes on a TPU. `podyard check --json` prints it under these names."""

    accelerator: str
    topology: str
    slices: int
    devices: int
    #: Under "state", the state alone. Under each phase of a step, all that is held at its peak.
    bytes_per_chip: dict[str, int]
    peak_bytes_per_chip: int
    limit_bytes_per_chip: int
    #: What one step's programs hand to the network between slices.
    bytes_between_slices_per_chip: int = 0


class ProgramReport(Struct, frozen=True, tag=True):
    """The answer of `check` or `tpu_compile` about a program that is sound."""

    parameters: int
    #: What the program's form has to add, such as its number of partitions.
    details: dict[str, object]
    #: The numbers of devices that it can run on; empty if its form has no such list.
    device_counts: tuple[int, ...] = ()
    compiled: CompileReport | None = None


class ProgramRefused(Struct, frozen=True, tag=True):
    """The answer of `check` or `tpu_compile` about a program with a mistake."""

    reason: str


class SelftestReport(Struct, frozen=True):
    """The answer of `selftest`: it added `bytes` from each device in `seconds`, at best."""

    devices: int
    bytes: int
    seconds: float


class ChipCoordinates(Struct, frozen=True):
    """The answer of `tpu_probe`: the x, y and z in the pod of each of this host's devices."""

    chips: list[list[int]]


class ReadUsage(Struct, frozen=True, tag=True):
    """Asks `tpu_telemetry` for the `WorkerUsage` at each of these ports."""

    ports: list[int]


class WorkerUsage(Struct, frozen=True):
    """What one worker's libtpu tells of its devices, in their order. Empty means unknown."""

    duty_percent: list[float] = []
    used_bytes: list[float] = []
    total_bytes: list[float] = []


class ReadHealth(Struct, frozen=True, tag=True):
    """Asks `tpu_telemetry` for the `HostHealth`."""


class HostHealth(Struct, frozen=True):
    """The rows of text in which libtpu scores a host's links and its chips' throttling."""

    links: list[str] = []
    throttle: list[str] = []


class RunHere(Struct, frozen=True):
    """What `podyard run --here` hands to the process that runs the program."""

    job_id: str
    spec: JobSpec
    #: How many devices a CPU is to count as.
    devices: int
    json: bool
