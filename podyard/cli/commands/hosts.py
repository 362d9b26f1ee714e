from podyard.cli.options import Json, Url
from podyard.cli.output import print_json, print_table
from podyard.client import AsyncClient


async def command(*, url: Url = None, json: Json = False) -> None:
    """List the cluster's hosts, the versions that they run, and the jobs on each."""
    async with AsyncClient(url) as client:
        hosts = await client.hosts()
    if json:
        print_json(hosts)
        return
    print_table(
        ("host", "state", "chips", "pod", "podyard", "jax", "jobs", "reason"),
        (
            (
                host.host,
                host.shown_state,
                f"{host.info.chips} {host.info.kind}{' (emulated)' if host.info.emulated else ''}",
                host.info.pod,
                host.info.software.podyard if host.info.software else "unknown",
                host.info.software.jax if host.info.software else "unknown",
                " ".join(host.jobs),
                host.reason,
            )
            for host in hosts
        ),
    )
