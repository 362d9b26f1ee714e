"""A job spec: the same fields in a job file and on the bus. Read one with `parse(JobSpec, ...)`."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from podyard_proto.base import (
    Count,
    Digest,
    Gigabytes,
    Name,
    Path,
    Positive,
    PositiveSeconds,
    Seconds,
    Value,
)

Priority = Literal["low", "normal", "high", "critical"]
Reservation = Literal["exclusive", "shared", "preemptible"]
ScalingPolicy = Literal["manual", "resource", "throughput", "cost"]
PlacementPolicy = Literal["pack", "spread", "coolest"]
CachePolicy = Literal["none", "lru", "adaptive"]

ProgramName = Annotated[
    str, Meta(pattern=r"^[\w.-]+:[\w.]+$(?!\n)", description="module:function, as in train:program")
]
Shape = Annotated[
    str,
    Meta(pattern=r"^[1-9]\d{0,3}(x[1-9]\d{0,3}){1,2}$(?!\n)", description="a shape such as 4x4"),
]
Text = Annotated[str, Meta(pattern=r"^[^\x00]*$", description="text with no NUL character")]
Variable = Annotated[
    str, Meta(pattern=r"^[A-Za-z_]\w*$(?!\n)", description="letters, digits and '_'")
]
Requirement = Annotated[
    str,
    Meta(pattern=r"^[\w./][^\x00\n]{0,999}$(?!\n)", description="a package, such as flax==0.12.0"),
]
Amount = Annotated[float, Meta(ge=0, le=1e9)]

#: For a program that gives neither `every` nor `every_steps`.
DEFAULT_CHECKPOINT_S = 600.0


class Resources(Value, frozen=True, omit_defaults=True):
    """What each worker needs, and how many workers there are."""

    workers: Positive | None = None
    devices_per_worker: Positive | None = None
    accelerator: Annotated[str, Meta(min_length=1, max_length=63)] | None = None
    topology: Shape | None = None
    cpu_cores: Amount = 0
    memory_gb: Gigabytes = 0
    device_memory_gb: Gigabytes = 0
    device_percent: Annotated[int, Meta(ge=1, le=100)] = 100
    min_tflops: Amount = 0
    min_link_gbps: Amount = 0
    group: Name | None = None
    placement: PlacementPolicy | None = None
    #: The only pod that it may run on.
    pod: Name | None = None
    #: It may take a part of that pod though no setting allows parts there, in order to test them.
    try_parts: bool = False

    def __post_init__(self) -> None:
        if self.try_parts and self.pod is None:
            raise ValueError("`try_parts` needs a `pod` to try them on")


class Elastic(Value, frozen=True, omit_defaults=True):
    min_workers: Positive = 1
    max_workers: Positive = 64
    initial_workers: Positive = 4
    policy: ScalingPolicy = "manual"
    cooldown: Seconds = 60.0
    max_pending_scales: Positive = 4
    checkpoint_on_scale: bool = True
    redistribute_state: bool = True
    #: For the `cost` policy: the time from the job's first start by which it should end.
    deadline: PositiveSeconds | None = None

    def __post_init__(self) -> None:
        if self.min_workers > self.max_workers:
            raise ValueError(
                f"min_workers ({self.min_workers}) is above max_workers ({self.max_workers})"
            )
        if self.deadline is not None and self.policy != "cost":
            raise ValueError('a deadline needs policy = "cost"')


class KeepBest(Value, frozen=True):
    """Which checkpoint stays besides the newest: the one at whose step a metric was best."""

    metric: Annotated[str, Meta(min_length=1, max_length=1000)]
    mode: Literal["min", "max"] = "min"

    def prefers(self, score: float, other: float) -> bool:
        return score < other if self.mode == "min" else score > other


class Checkpointing(Value, frozen=True, omit_defaults=True):
    #: With neither `every` nor `every_steps`, every ten minutes.
    every: PositiveSeconds | None = None
    every_steps: Positive | None = None
    dir: Path | None = None
    keep: Annotated[int, Meta(ge=1, le=1000)] = 3
    resume_from: Path | None = None
    init_from: Path | None = None
    keep_best: KeepBest | None = None

    def __post_init__(self) -> None:
        if self.resume_from and self.init_from:
            raise ValueError("give resume_from or init_from, not both")


class Cache(Value, frozen=True, omit_defaults=True):
    """Each host's cache of a program's samples."""

    policy: CachePolicy = "lru"
    size_gb: Annotated[float, Meta(ge=0, le=1e4, extra={"unit": "gigabytes"})] = 1.0


class JobSpec(Value, frozen=True, omit_defaults=True):
    name: Name = "job"
    program: ProgramName | None = None
    command: Annotated[tuple[Text, ...], Meta(min_length=1)] | None = None
    steps: Positive | None = None
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)] = 0
    #: With no bundle, an absolute path on the hosts.
    workdir: Path | None = None
    #: Set by the client, once it has shipped `workdir`.
    bundle: Digest | None = None
    queue: Name = "default"
    priority: Priority = "normal"
    reservation: Reservation = "shared"
    estimate: PositiveSeconds | None = None
    time_limit: PositiveSeconds | None = None
    after: Annotated[tuple[Name, ...], Meta(max_length=1000)] = ()
    retries: Count = 0
    grace: Seconds = 30.0
    resumable: bool = False
    #: How long a step may take before its worker counts as hung; by default the cluster's.
    progress_timeout: PositiveSeconds | None = None
    #: Every so many steps, compute one partition on two hosts and compare the bits.
    verify_every: Positive | None = None
    params: dict[str, Any] = {}
    env: dict[Variable, Text] = {}
    labels: dict[str, str] = {}
    resources: Resources = Resources()
    elastic: Elastic | None = None
    checkpoint: Checkpointing = Checkpointing()
    cache: Cache = Cache()
    #: Packages that each host installs, once, on top of its own.
    requirements: Annotated[tuple[Requirement, ...], Meta(max_length=1000)] = ()
    #: Write a program's metrics to `tensorboard` in its checkpoint folder.
    tensorboard: bool = False
    #: Run in the environment of the folder's own `pyproject.toml` and `uv.lock`.
    project: bool = False
    #: More requirements, as for pip's `-r`. A job file may list `-r FILE` among the others.
    requirement_files: Annotated[tuple[Path, ...], Meta(max_length=20)] = ()
    #: The variables of `env` that are masked in its log too. The client fills in their values.
    secrets: Annotated[tuple[Variable, ...], Meta(max_length=100)] = ()
    #: In place of `steps`: so many passes over a program's data, rounded up to a whole step.
    epochs: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    #: The most that each host keeps of the files that the job creates or changes; 0 keeps none.
    max_output_gb: Gigabytes = 50

    def __post_init__(self) -> None:
        if (self.program is None) == (self.command is None):
            raise ValueError("a job needs either `program` or `command`, and not both")
        if self.epochs and self.steps:
            raise ValueError("give `steps` or `epochs`, not both")
        if self.command and self.epochs:
            raise ValueError("`epochs` is for a program; a command reads its data itself")
        if self.command and self.checkpoint.keep_best:
            raise ValueError("`keep_best` is for a program; in a command, use Orbax's `best_fn`")
        if self.elastic and self.resources.workers:
            raise ValueError("give `resources.workers` for a fixed size, or [elastic], not both")

    @property
    def all_requirements(self) -> tuple[str, ...]:
        """Its requirements and their files, as lines for pip."""
        return *(f"-r {file}" for file in self.requirement_files), *self.requirements

    @property
    def has_packages(self) -> bool:
        """Whether its hosts install anything for it."""
        return self.project or bool(self.all_requirements)

    @property
    def can_resume(self) -> bool:
        """Whether stopping the job loses nothing."""
        return self.program is not None or self.resumable
