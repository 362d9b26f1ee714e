from podyard.cli.options import Json, Url
from podyard.cli.output import note, print_json, print_table
from podyard.client import AsyncClient


async def command(*, url: Url = None, json: Json = False) -> None:
    """List the pods that the provisioner has asked for, and what keeps it from making more."""
    async with AsyncClient(url) as client:
        pods = await client.pods()
        sources = [] if json else await client.sources()
    if json:
        print_json(pods)
        return
    print_table(
        ("pod", "source", "zone", "accelerator", "state", "hosts", "reason"),
        (
            (p.name, p.source, p.zone, p.accelerator, p.state, str(len(p.hosts)), p.reason)
            for p in pods
        ),
    )
    for source in sources:
        if source.reason:
            note(source.reason)
    if not sources:
        note("The cluster's config file has no [provision] table.")
