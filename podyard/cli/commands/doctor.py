import dataclasses
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from podyard import doctor, pod_doctor
from podyard.cli.commands.executor import ExecutorFlags
from podyard.cli.options import Json
from podyard.cli.output import FAILED, note, print_json, say
from podyard.client.address import find_url
from podyard.client.asynchronous import AsyncClient
from podyard.errors import PodyardError
from podyard.local.folder import data_home
from podyard_executor import hardware
from podyard_executor.processes import proxies
from podyard_proto import subjects
from podyard_proto.parsing import InvalidInput, parse_duration, suggest
from podyard_shared.wording import counted

#: Where the systemd units keep a host's settings.
_UNIT_SETTINGS = "etc/podyard/podyard.env"
_ASK_S, _COLLECTIVE_S, _POD_WAIT_S = 5.0, 120.0, 600.0


async def command(
    *,
    flags: Annotated[ExecutorFlags | None, Parameter(name="*")] = None,
    storage: str | None = None,
    timeout: str | None = None,
    jobs: bool | None = None,
    json: Json = False,
) -> int:
    """Test this host, given the executor's flags; or with --pod alone, test that pod with jobs.

    Parameters
    ----------
    storage
        The checkpoint folder to try; by default PODYARD_CHECKPOINT_ROOT, else the local one.
        For a pod, by default the cluster's.
    timeout
        How long the collective may take, by default 2m; or each wait for a pod's job, 10m.
    jobs
        Whether --pod names a pod to test with jobs, or this host's pod. By default the first,
        unless this machine is a host or another flag of the executor is given.
    """
    flags = flags or ExecutorFlags()
    seconds = None if timeout is None else parse_duration(timeout)
    if jobs and flags.pod is None:
        raise InvalidInput("--jobs tests a pod; name it with --pod")
    if jobs or (jobs is None and await _means_a_pod(flags)):
        return await _examine_pod(flags, storage, _POD_WAIT_S if seconds is None else seconds, json)
    return await _examine_host(flags, storage, _COLLECTIVE_S if seconds is None else seconds, json)


async def _means_a_pod(flags: ExecutorFlags) -> bool:
    """Whether --pod asks for a test of that pod. On a host it only names the host's pod."""
    if (
        flags.pod is None
        or flags != ExecutorFlags(url=flags.url, pod=flags.pod)
        or not find_url(flags.url)
    ):
        return False
    try:
        async with AsyncClient(flags.url, timeout=_ASK_S) as client:
            pods = await pod_doctor.pods_on_map(client)
    except PodyardError:
        return False  # The host's checks tell what is wrong. A host's key may not see the map.
    if flags.pod not in pods:
        note(f"podyard: the cluster has no pod {flags.pod} yet, so this tests the host")
        return False
    is_known = any(host.info.name == flags.name for hosts in pods.values() for host in hosts)
    if is_known or _discover(flags).info.platform != "cpu":
        note(f"podyard: this tests the host that it runs on; --jobs tests the pod {flags.pod}")
        return False
    return True


async def _examine_pod(
    flags: ExecutorFlags, storage: str | None, seconds: float, json: bool
) -> int:
    async with AsyncClient(flags.url) as client:
        pods = await pod_doctor.pods_on_map(client)
        if not (hosts := pods.get(flags.pod or "")):
            hint = suggest(flags.pod or "", pods) if pods else "no host has joined"
            raise InvalidInput(f"the cluster has no pod {flags.pod!r}; {hint}")
        info = hosts[0].info
        kind = f"{'emulated ' * info.emulated}{info.kind} host"
        note(f"podyard: testing the pod {info.pod}, of {counted(len(hosts), kind)}, with jobs")
        examiner = pod_doctor.PodDoctor(client, hosts, seconds, storage)
        findings = await _report(examiner.examine(), json)
    ok, settings = _passed(findings), pod_doctor.settings_for(info, findings)
    if json:
        pod = {"pod": info.pod, "emulated": info.emulated}
        print_json(
            {"ok": ok, **pod, "checks": findings, "settings": settings, "jobs": examiner.jobs}
        )
    elif settings:
        say("\nFor the topology file; in the cluster's config file, write [[layout.pods]]:\n")
        say(f'[[pods]]\nname = "{info.pod}"')
        say(f"whole_pod_only = {str(settings['whole_pod_only']).lower()}")
    return 0 if ok else FAILED


async def _examine_host(
    flags: ExecutorFlags, storage: str | None, seconds: float, json: bool
) -> int:
    if find_url(flags.url) is None:
        _log_in_as_the_executor(flags.sysroot / _UNIT_SETTINGS)
    host = _discover(flags)
    os.environ.update(proxies.exemptions(os.environ, [host.info.address]))
    root = storage or os.environ.get("PODYARD_CHECKPOINT_ROOT") or data_home() / "checkpoints"
    findings = await _report(doctor.examine(host, flags.url, str(root), seconds), json)
    if json:
        print_json({"ok": _passed(findings), "host": host.info, "checks": findings})
    return 0 if _passed(findings) else FAILED


def _discover(flags: ExecutorFlags) -> hardware.Hardware:
    folder = flags.dir or data_home() / "hosts" / subjects.token(flags.name, "host name")
    return hardware.discover(dataclasses.replace(flags, dir=folder))


async def _report(checks: AsyncIterator[doctor.Finding], json: bool) -> list[doctor.Finding]:
    findings = []
    async for finding in checks:
        findings.append(finding)
        if not json:
            detail = finding.detail.replace("\n", "\n" + " " * 20)
            say(f"{finding.status:<8} {finding.check:<10} {detail}")
    return findings


def _passed(findings: list[doctor.Finding]) -> bool:
    return all(finding.status != "failed" for finding in findings)


def _log_in_as_the_executor(settings: Path) -> None:
    """Take the cluster's URL and the host's key from the file that only systemd otherwise reads."""
    try:
        lines = settings.read_text(errors="replace").splitlines()
    except FileNotFoundError:
        return
    except OSError as error:
        note(f"podyard: cannot read {settings}: {error.strerror}; run the doctor as root")
        return
    for line in lines:
        name, _, value = map(str.strip, line.partition("="))
        if name in ("PODYARD_URL", "PODYARD_CREDS"):
            os.environ.setdefault(name, value.strip("\"'"))
