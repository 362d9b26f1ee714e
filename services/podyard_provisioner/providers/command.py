"""Pods from any cloud, by way of a site's own programs. docs/provisioning.md has the contract."""

import asyncio
import contextlib
import os
import shlex
import signal
import tempfile

import msgspec

from podyard_proto import limits
from podyard_provisioner.joining import JoinDetails
from podyard_provisioner.orders import Create, Delete, Failure, ListedPod, ProviderError, Site
from podyard_provisioner.providers.base import price_flags
from podyard_shared.topology.accelerators import canonical_kind

#: What a program's exit code says. Any other but 0 is a refusal.
_FAILURES: dict[int, Failure] = {10: "stock_out", 11: "quota", 75: "passing"}
_LIST_BYTES = 8 * limits.MIB
_ERROR_BYTES = 2 * limits.KIB


class CommandProvider:
    """Runs `create`, `delete` and `list`, with the particulars in their environment."""

    async def create(self, order: Create, ticket: JoinDetails) -> None:
        settings = order.site.settings
        if any(found.name == order.pod for found in await self.survey(order.site)):
            return
        flags = ["--pod", order.pod, *price_flags(settings)]
        # An executor counts its accelerators, but must be told how many CPU devices to offer.
        if canonical_kind(settings.accelerator or "") == "cpu" and settings.devices_per_host:
            flags += ["--devices", str(settings.devices_per_host)]
        given = {
            "POD": order.pod,
            "OWNER": order.owner,
            "TOKEN": ticket.token,
            "RELEASE": settings.release or "",
            "RELEASE_SHA256": settings.release_sha256 or "",
            "EXECUTOR_FLAGS": shlex.join(flags),
        }
        await _run(settings.create, order.site, given)

    async def delete(self, order: Delete) -> None:
        await _run(order.site.settings.delete, order.site, {"POD": order.pod})

    async def survey(self, site: Site) -> list[ListedPod]:
        output = await _run(site.settings.list, site, {})
        try:
            return msgspec.json.decode(output, type=list[ListedPod])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            why = f"{site.settings.list[0]} must print a JSON list of pods: {error}"
            raise ProviderError("refused", why) from None


async def _run(program: tuple[str, ...], site: Site, given: dict[str, str]) -> bytes:
    settings = site.settings
    given = given | {
        "SOURCE": site.source,
        "ZONE": site.zone,
        "ACCELERATOR": settings.accelerator or "",
        "HOSTS": str(settings.host_count),
        "SPOT": "true" if settings.spot else "false",
    }
    # The provisioner's own PODYARD_ variables name its credentials.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PODYARD_")}
    environment |= {f"PODYARD_{name}": value for name, value in given.items()}
    # These are files, because a daemon that the program starts would keep a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = await asyncio.create_subprocess_exec(
                *program,
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        except OSError as error:
            raise ProviderError("refused", f"cannot run {program[0]}: {error.strerror}") from None
        try:
            code = await process.wait()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
        if code:
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - _ERROR_BYTES))
            lines = errors.read().decode(errors="replace").strip().splitlines()
            failure = "passing" if code < 0 else _FAILURES.get(code, "refused")
            raise ProviderError(failure, lines[-1] if lines else f"{program[0]} exited with {code}")
        if output.seek(0, os.SEEK_END) > _LIST_BYTES:
            raise ProviderError("refused", f"{program[0]} printed over {_LIST_BYTES:,} bytes")
        output.seek(0)
        return output.read()
