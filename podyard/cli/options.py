"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

Url = Annotated[
    str | None,
    Parameter(help="The cluster's NATS URL; by default PODYARD_URL, else the local cluster."),
]
Json = Annotated[
    bool, Parameter(negative=(), show_default=False, help="Print only JSON on standard output.")
]
Follow = Annotated[
    bool,
    Parameter(
        alias="-f",
        negative=(),
        show_default=False,
        help="Keep printing as more arrives; with --json, one object a line.",
    ),
]
JobId = Annotated[str, Parameter(help="A job's id, a unique prefix of it, or its name.")]
Jobs = Annotated[
    str, Parameter(help="A job's id, a unique prefix of it, its name, or a sweep's id.")
]
MoreJobs = Annotated[str, Parameter(help="More jobs or sweeps.")]
JobWords = Annotated[
    str,
    Parameter(
        help="A job file; a Python file; or `--` and then a command, to be run in a copy of the "
        "current folder."
    ),
]
#: The words after `--`, which the parser alone cannot tell from the others.
AfterDashes = Annotated[tuple[str, ...], Parameter(parse=False)]
Workers = Annotated[int | None, Parameter(help="Short for --set resources.workers=N.")]
RequestId = Annotated[
    str | None,
    Parameter(help="Any text of your own. Using it again gives the same job, for 30 days."),
]
JobFile = Annotated[Path, Parameter(help="A job file in TOML, YAML or JSON.")]
Overrides = Annotated[
    list[str] | None,
    Parameter(
        name="--set",
        json_list=False,
        help="Override a field of the job, as in params.learning_rate=3e-4. May be repeated.",
    ),
]
Ship = Annotated[
    bool, Parameter(help="With --no-ship, the hosts use workdir where it is, on a shared disk.")
]
Dir = Annotated[
    Path | None,
    Parameter(help="The cluster's folder; by default ~/.local/share/podyard/cluster."),
]
Http = Annotated[str, Parameter(help="Where to serve /metrics and /healthz, as HOST:PORT.")]
