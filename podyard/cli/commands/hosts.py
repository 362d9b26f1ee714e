from podyard.cli.options import Json, Url
from podyard.cli.output import print_json, print_table
from podyard.client import AsyncClient


async def command(*, url: Url = None, json: Json = False) -> None:
    """List the cluster's hosts, and the jobs on each."""
    async with AsyncClient(url) as client:
        hosts = await client.hosts()
    if json:
        print_json(hosts)
        return
    print_table(
        ("host", "state", "chips", "pod", "jobs", "reason"),
        (
            (
                host.host,
                host.shown_state,
                f"{host.info.chips} {host.info.kind}{' (emulated)' if host.info.emulated else ''}",
                host.info.pod,
                " ".join(host.jobs),
                host.reason,
            )
            for host in hosts
        ),
    )
