"""What Google Cloud tells a TPU host: which pod it is in, and when it will be stopped."""

import contextlib
import http.client
import json
import re
import time
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from podyard_proto.parsing import InvalidInput

_DEFAULT_ADDRESS = "metadata.google.internal"
_TIMEOUT_S = 2.0
_MOST_BYTES = 2**20
_TRIES = 3
_TRY_PAUSE_S = 0.2


class MetadataClient:
    """A client of the metadata service. It ignores proxies, since none could reach the service."""

    def __init__(self, address: str) -> None:
        self.address = address
        try:
            http.client.HTTPConnection(address)  # This parses the address, and connects to nothing.
        except http.client.InvalidURL:
            raise InvalidInput(f"the metadata address {address!r} is not HOST[:PORT]") from None

    @classmethod
    def at(cls, address: str | None, environ: Mapping[str, str]) -> "MetadataClient | None":
        """The service at `address`, or else at the usual one; `None` if the address is "off"."""
        address = address or environ.get("GCE_METADATA_IP") or _DEFAULT_ADDRESS
        return None if address == "off" else cls(address)

    def get(self, key: str) -> str | None:
        """The value of a key, or `None` unless the service answers with status 200. Blocks."""
        connection = http.client.HTTPConnection(self.address, timeout=_TIMEOUT_S)
        failures = OSError, UnicodeError, http.client.HTTPException
        with contextlib.closing(connection), contextlib.suppress(*failures):
            path = f"/computeMetadata/v1/instance/{key}"
            connection.request("GET", path, headers={"Metadata-Flavor": "Google"})
            response = connection.getresponse()
            if response.status == 200:
                return response.read(_MOST_BYTES).decode().strip()
        return None


class PodFacts(NamedTuple):
    """What the cloud says of this host's pod. A field is empty if it does not say."""

    name: str = ""
    accelerator_type: str = ""
    topology: str = ""
    #: The hosts' addresses, in the order of their worker ids.
    hosts: tuple[str, ...] = ()
    worker_id: str = ""
    wrap: str = ""
    #: Whether the pod is wired as a twisted torus.
    twisted: str = ""
    #: Whether the pod routes around faulty optical links.
    resilient: str = ""


def facts_from_environment(environ: Mapping[str, str]) -> PodFacts:
    """Reads GKE's TPU_ variables, which hold what a TPU VM has in its `tpu-env` attribute."""
    values = {name[4:]: value for name, value in environ.items() if name.startswith("TPU_")}
    hosts = tuple(filter(None, map(str.strip, values.get("WORKER_HOSTNAMES", "").split(","))))
    renamed = {
        "NODE_ID": values.get("NAME", ""),
        "WRAP": values.get("TOPOLOGY_WRAP", ""),
        "ALT": values.get("TOPOLOGY_ALT", ""),
        "ENABLE_ICI_RESILIENCY": environ.get("ENABLE_ICI_RESILIENCY", ""),
    }
    return _facts(values | renamed, hosts)


def facts_from_metadata(metadata: MetadataClient) -> PodFacts:
    """Reads a TPU VM's attributes. Blocks."""
    for _ in range(_TRIES):
        if accelerator_type := metadata.get("attributes/accelerator-type"):
            break
        time.sleep(_TRY_PAUSE_S)
    else:
        return PodFacts()
    lines = (metadata.get("attributes/tpu-env") or "").splitlines()
    pairs = (line.partition(":") for line in lines)
    values = {key.strip(): value.strip().strip("'\"") for key, _, value in pairs}
    values["ACCELERATOR_TYPE"] = accelerator_type
    for name, key in (("NODE_ID", "instance-id"), ("WORKER_ID", "agent-worker-number")):
        values[name] = metadata.get(f"attributes/{key}") or values.get(name, "")
    endpoints = (metadata.get("attributes/worker-network-endpoints") or "").split(",")
    # An endpoint is a host name, or in the old form, name:id:address.
    return _facts(values, tuple(e.strip().split(":", 2)[-1] for e in endpoints if e.strip()))


def _facts(values: Mapping[str, str], hosts: tuple[str, ...]) -> PodFacts:
    return PodFacts(
        name=values.get("NODE_ID", ""),
        accelerator_type=values.get("ACCELERATOR_TYPE", ""),
        # The accelerator type cannot give the topology, since one type covers several shapes.
        topology=values.get("TOPOLOGY") or _topology_from_bounds(values),
        hosts=hosts,
        worker_id=values.get("WORKER_ID", ""),
        wrap=values.get("WRAP", ""),
        twisted=values.get("ALT") or values.get("TPU_TOPOLOGY_ALT", ""),
        resilient=values.get("ENABLE_ICI_RESILIENCY", ""),
    )


def _topology_from_bounds(values: Mapping[str, str]) -> str:
    """The grid of hosts times each host's grid of chips; empty if either is unknown."""
    bounds = [values.get(name, "") for name in ("HOST_BOUNDS", "CHIPS_PER_HOST_BOUNDS")]
    if not all(re.fullmatch(r"\d{1,4},\d{1,4},\d{1,4}", text) for text in bounds):
        return ""
    grid, block = (text.split(",") for text in bounds)
    return "x".join(str(int(a) * int(b)) for a, b in zip(grid, block, strict=True))


def notice(metadata: MetadataClient) -> str:
    """Why the host is about to be taken away, or nothing."""
    if metadata.get("preempted") == "TRUE":
        return "the cloud is preempting it"
    if metadata.get("maintenance-event") == "TERMINATE_ON_HOST_MAINTENANCE":
        return "the cloud is about to stop it for maintenance"
    return ""


def planned_maintenance(metadata: MetadataClient) -> float | None:
    """When the next maintenance window opens."""
    with contextlib.suppress(ValueError, TypeError, AttributeError, KeyError):
        plan = json.loads(metadata.get("upcoming-maintenance?alt=json") or "")
        # The fields come in camel case or in snake case.
        fields = {name.replace("_", "").lower(): value for name, value in plan.items()}
        return datetime.fromisoformat(fields["windowstarttime"]).timestamp()
    return None
