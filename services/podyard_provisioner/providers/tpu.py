"""Pods from the Cloud TPU API: a queued resource with one node, or a node by itself.

Both have the pod's name. A queued resource has no labels, so it is known by its node's.
"""

import asyncio
import shlex
import uuid
from importlib import resources

from msgspec import structs

from podyard_provisioner.joining import JoinDetails
from podyard_provisioner.orders import Condition, Create, Delete, ListedPod, ProviderError, Site
from podyard_provisioner.providers.base import price_flags
from podyard_provisioner.providers.tpu_api import (
    ENDPOINT,
    SCOPE,
    ApiError,
    Json,
    TpuApi,
    failure_of,
)
from podyard_shared.settings.provision import PodSource
from podyard_shared.topology.accelerators import parse_slice

OWNER_LABEL = "podyard-owner"

#: A label's value has no capitals, so the source's name is in the node's metadata.
_SOURCE_KEY = "podyard-source"
_RUNTIMES = {"v5e": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
_OLDER_RUNTIME = "tpu-ubuntu2204-base"
#: Any other state of a node, even one that is new to us, is left to its hosts to judge.
_NODES: dict[str, Condition] = {
    "PREEMPTED": "dead",
    "TERMINATED": "dead",
    "STOPPED": "dead",
    "HIDDEN": "dead",
    "DELETING": "deleting",
}
_QUEUED: dict[str, Condition] = {
    "PROVISIONING": "running",
    "ACTIVE": "running",
    "FAILED": "dead",
    "SUSPENDING": "dead",
    "SUSPENDED": "dead",
    "DELETING": "deleting",
}


class TpuProvider:
    """Makes spot, reserved and on-demand TPUs, whose hosts install a release and then join."""

    def __init__(self) -> None:
        self._apis: dict[str, TpuApi] = {}
        #: The operations that are making pods. A stock-out shows only there, and only later.
        self._operations: dict[Create, str] = {}

    async def create(self, order: Create, ticket: JoinDetails) -> None:
        await asyncio.to_thread(self._create, order, ticket)

    async def delete(self, order: Delete) -> None:
        await asyncio.to_thread(self._delete, order)

    async def survey(self, site: Site) -> list[ListedPod]:
        return await asyncio.to_thread(self._survey, site)

    def _open(self, site: Site) -> tuple[TpuApi, str]:
        """The site's API, and the name of its zone there."""
        endpoint = site.settings.endpoint or ENDPOINT
        api = self._apis.setdefault(endpoint, TpuApi(endpoint))
        project = site.settings.project or api.default_project()
        return api, f"projects/{project}/locations/{site.zone}"

    def _create(self, order: Create, ticket: JoinDetails) -> None:
        settings = order.site.settings
        if not settings.release:
            raise ProviderError("refused", "the source needs release and release_sha256")
        if not ticket.token:
            why = "TPUs can join only a secured cluster, such as `podyard control` makes"
            raise ProviderError("refused", why)
        (api, parent), node = self._open(order.site), _node(order, ticket)
        try:
            if settings.queued:
                spec = {"parent": parent, "nodeId": order.pod, "node": node}
                operation = api.call(
                    "POST",
                    f"{parent}/queuedResources",
                    {"tpu": {"nodeSpec": [spec]}, **_tier(settings)},
                    queuedResourceId=order.pod,
                    requestId=_request_id(order.pod),
                )
            else:
                node["schedulingConfig"] = {"spot": settings.spot, "reserved": settings.reserved}
                operation = api.call("POST", f"{parent}/nodes", node, nodeId=order.pod)
        except ApiError as error:
            if error.status != 409:  # Otherwise an earlier try has made it.
                raise
        else:
            self._operations[order] = operation["name"]

    def _delete(self, order: Delete) -> None:
        api, parent = self._open(order.site)
        # Deleting only the node would leave its queued resource, which counts against quota.
        for collection, query in ("queuedResources", {"force": "true"}), ("nodes", {}):
            try:
                api.call("DELETE", f"{parent}/{collection}/{order.pod}", None, **query)
                break
            except ApiError as error:
                if error.status != 404:
                    raise
        for made in [made for made in list(self._operations) if made.pod == order.pod]:
            self._operations.pop(made, None)

    def _survey(self, site: Site) -> list[ListedPod]:
        api, parent = self._open(site)
        pods: dict[str, ListedPod] = {}
        for queued in api.list(parent, "queuedResources"):
            node = (queued.get("tpu", {}).get("nodeSpec") or [{}])[0].get("node", {})
            state = queued.get("state", {})
            found = _found(queued, node, _QUEUED.get(state.get("state"), "waiting"), state)
            error = state.get("failedData", {}).get("error", {})
            pods[found.name] = _failed(found, error) if found.detail == "FAILED" else found
        for node in api.list(parent, "nodes"):
            found = _found(node, node, _NODES.get(node.get("state", ""), "running"), node)
            queued_as = pods.get(found.name)
            if queued_as is None:
                pods[found.name] = found
            elif queued_as.state == "running" and found.state != "running":
                # Its queued resource has yet to be deleted, even if the node is on its way out.
                pods[found.name] = structs.replace(found, state="dead")
        for order, name in list(self._operations.items()):
            if order.site == site and (failed := self._outcome(api, order, name)):
                is_deleting = order.pod in pods and pods[order.pod].state == "deleting"
                pods |= {} if is_deleting else {order.pod: failed}
        return [found for found in pods.values() if found.owner]

    def _outcome(self, api: TpuApi, order: Create, name: str) -> ListedPod | None:
        """The pod as a dead one, if the operation that was making it has failed."""
        try:
            operation = api.call("GET", name)
        except ApiError as error:
            if error.status != 404:
                raise
            operation = {"done": True}
        if "error" in operation:
            return _failed(ListedPod(order.pod, order.owner, order.site.source), operation["error"])
        if operation.get("done"):
            self._operations.pop(order, None)
        return None


def _found(resource: Json, node: Json, condition: Condition, state: Json) -> ListedPod:
    return ListedPod(
        name=resource["name"].rpartition("/")[2],
        owner=node.get("labels", {}).get(OWNER_LABEL, ""),
        source=node.get("metadata", {}).get(_SOURCE_KEY, ""),
        state=condition,
        detail=str(state.get("state", "")),
    )


def _failed(found: ListedPod, error: Json) -> ListedPod:
    detail = str(error.get("message") or f"error code {error.get('code')}")[:300]
    return structs.replace(found, state="dead", failure=failure_of(error), detail=detail)


def _request_id(pod: str) -> str:
    """The same for each try, which makes a repeat harmless."""
    return str(uuid.UUID(bytes=uuid.uuid5(uuid.NAMESPACE_DNS, pod).bytes, version=4))


def _tier(settings: PodSource) -> Json:
    if settings.reservation:
        return {"guaranteed": {}, "reservationName": settings.reservation}
    if settings.reserved:
        return {"guaranteed": {}}
    return {"spot": {}} if settings.spot else {}


def _node(order: Create, ticket: JoinDetails) -> Json:
    settings = order.site.settings
    tpu, shape = parse_slice(settings.accelerator or "")
    network = {"network": settings.network, "subnetwork": settings.subnetwork}
    node: Json = {
        "runtimeVersion": settings.runtime_version or _RUNTIMES.get(tpu.kind, _OLDER_RUNTIME),
        "labels": {OWNER_LABEL: order.owner},
        "networkConfig": {key: value for key, value in network.items() if value}
        | {"enableExternalIps": settings.external_ips},
        "metadata": {
            "startup-script": resources.files(__package__).joinpath("startup.sh").read_text(),
            _SOURCE_KEY: order.site.source,
            "podyard-token": ticket.token,
            "podyard-release": settings.release,
            "podyard-release-sha256": settings.release_sha256,
            "podyard-flags": shlex.join(["--pod", order.pod, *price_flags(settings)]),
        },
    }
    if tpu.cubes:  # A number of chips has several shapes there.
        node["acceleratorConfig"] = {"type": tpu.kind.upper(), "topology": tpu.format(shape)}
    else:
        node["acceleratorType"] = tpu.accelerator_type(shape)
    if settings.service_account:
        node["serviceAccount"] = {"email": settings.service_account, "scope": [SCOPE]}
    return node
