"""The whole of the config file, with the timeouts and other settings at its top level."""

import contextlib
import os
from pathlib import Path as FilePath
from typing import Literal

from msgspec import structs

from podyard_proto.base import Name, Path, Positive, PositiveSeconds
from podyard_proto.parsing import InvalidInput, parse
from podyard_shared.documents import read_document
from podyard_shared.settings.layout import LayoutSettings, with_topology
from podyard_shared.settings.provision import PodSource
from podyard_shared.settings.retention import Retention
from podyard_shared.settings.scheduling import SchedulingSettings


class ClusterSettings(SchedulingSettings, frozen=True):
    """The whole of a cluster's config file."""

    heartbeat_interval: PositiveSeconds = 1.0
    #: How long a host may be silent before it is lost.
    failure_timeout: PositiveSeconds = 30.0
    #: How long a step may take before its worker is hung; more if the job's steps are long.
    progress_timeout: PositiveSeconds = 60.0
    #: How long a job may take to load and to finish a generation's first step.
    startup_timeout: PositiveSeconds = 1800.0
    #: How long a stopped job waits for a checkpoint that keeps failing.
    save_timeout: PositiveSeconds = 120.0
    #: How many different jobs a host may fail in a row, and how long it then takes none.
    quarantine_after: Positive = 3
    quarantine_for: PositiveSeconds = 600.0
    #: Where jobs with no `checkpoint.dir` keep checkpoints; by default under the user's home.
    checkpoint_dir: Path | None = None
    #: The nats-server program for a local cluster.
    nats_server: Path | None = None
    #: How many NATS servers keep each stream.
    replicas: Literal[1, 3, 5] = 1
    retention: Retention = Retention()
    layout: LayoutSettings = LayoutSettings()
    #: The sources of pods, by name.
    provision: dict[Name, PodSource] = {}

    def __post_init__(self) -> None:
        if check := getattr(super(), "__post_init__", None):
            check()
        if self.failure_timeout < 2 * self.heartbeat_interval:
            raise ValueError("failure_timeout must be at least twice heartbeat_interval")
        bucket = "/".join((self.checkpoint_dir or "").split("/")[:3])
        for name, source in self.provision.items():
            if "://" in bucket and (source.release or "").startswith(f"{bucket}/"):
                raise ValueError(f"the release of {name} is in {bucket}, which jobs can write")


def load_settings(path: FilePath | None) -> ClusterSettings:
    if path is None:
        return ClusterSettings()
    document = read_document(path)
    try:
        settings = parse(ClusterSettings, document)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    return structs.replace(settings, layout=with_topology(settings.layout, path))


class SettingsFile:
    """The current settings, read again when the config file or its topology file changes."""

    def __init__(self, path: FilePath | None) -> None:
        self._path = path
        self.settings = load_settings(path)
        self._seen = self._loaded = self._stamp()

    def reload(self) -> ClusterSettings | None:
        """The new settings, if any. A bad file raises `InvalidInput` once, and changes nothing."""
        before, self._seen = self._seen, self._stamp()
        # A file that is still changing may be half written, so it is read only once two looks in a
        # row find it the same.
        if self._seen != before or self._seen == self._loaded:
            return None
        self._loaded = self._seen
        self.settings = load_settings(self._path)
        return self.settings

    def _stamp(self) -> list[tuple[int, int, int]]:
        stamps = []
        for path in (self._path or "", self.settings.layout.topology or ""):
            with contextlib.suppress(OSError):
                found = os.stat(path)
                stamps.append((found.st_mtime_ns, found.st_size, found.st_ino))
        return stamps
