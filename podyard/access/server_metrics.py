"""What a gatekeeper tells Prometheus of its NATS server: room on its disk, and its certificates."""

import asyncio
import contextlib
import shutil

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from podyard.access import certificates, reload
from podyard.access.roles import SYSTEM
from podyard.access.roster import Server
from podyard.access.server_folder import ServerFolder
from podyard_shared import bus

_ROUND_S = 30.0


class ServerMetrics:
    """The newest readings of one server. While it does not answer, the last ones stand."""

    def __init__(self) -> None:
        self._bytes: dict[str, float] = {}
        self._expiry: dict[str, float] = {}

    async def keep_reading(self, folder: ServerFolder, server: Server) -> None:
        while True:
            with contextlib.suppress(*bus.BUS_ERRORS):
                await self._read(folder, server)
            await asyncio.sleep(_ROUND_S)

    async def _read(self, folder: ServerFolder, server: Server) -> None:
        store = (await reload.variables(folder.url(server, SYSTEM)))["jetstream"]
        used = store["stats"]["storage"]
        # NATS sets itself a limit as it starts, and other files may fill the disk before that.
        free = min(store["config"]["max_storage"] - used, shutil.disk_usage(folder.path).free)
        self._bytes = {"used": used, "free": free}
        # It is the certificate that the server shows, which a renewed file does not change.
        pems = {"server": await reload.shown_certificate(server), "authority": folder.authority()}
        self._expiry = {kind: certificates.expiry(pem.encode()) for kind, pem in pems.items()}

    def families(self) -> list[Metric]:
        store = GaugeMetricFamily(
            "podyard_nats_store_bytes", "What NATS has `used`, and has `free`.", labels=["state"]
        )
        expiry = GaugeMetricFamily(
            "podyard_certificate_expiry_timestamp_seconds",
            "When the certificate of the `server`, or of the `authority`, expires.",
            labels=["certificate"],
        )
        for family, values in ((store, self._bytes), (expiry, self._expiry)):
            for label, value in values.items():
                family.add_metric([label], value)
        return [store, expiry]
