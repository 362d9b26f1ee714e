import time
from typing import Annotated, Any

from cyclopts import Parameter

from podyard.cli.event_summaries import headline
from podyard.cli.options import Follow, Json, Url
from podyard.cli.output import note, print_json, say
from podyard.client import AsyncClient


async def command(
    job: str | None = None,
    /,
    *,
    follow: Follow = False,
    all: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """Show what the services decided about hosts and your jobs, and why.

    Parameters
    ----------
    job
        Only this job's events. Give its id, a unique prefix of that, or its name.
    all
        Every event in the services' logs, with its fields; --json always has them all.
    """
    async with AsyncClient(url) as client:
        events = client.events(job, follow)
        if json and not follow:
            print_json([event async for event in events])
        async for event in events:
            if json:
                print_json(event)
            elif event["type"] == "EventsMissed":
                note(f"podyard: events may be missing: {event['reason']}")
            elif all:
                say(_line(event))
            elif text := headline(event):
                say(f"{_clock(event['time'])}  {text}")


def _clock(seconds: float) -> str:
    return time.strftime("%m-%d %H:%M:%S", time.localtime(seconds))


def _line(event: dict[str, Any]) -> str:
    """The short fields, then the reason; --json has everything."""
    fields = event.get("placement", {}) | event
    clock = _clock(fields.pop("time"))
    head = f"{clock}  {fields.pop('service'):<10}  {fields.pop('type'):<19}"
    subject = fields.pop("job_id", None) or fields.pop("host", None) or fields["info"]["name"]
    reason = str(fields.pop("reason", "")).partition("\n")[0]
    if shares := fields.get("shares"):
        fields["hosts"] = ",".join(share["host"] for share in shares)
    details = " ".join(
        f"{key}={value}"
        for key, value in fields.items()
        if isinstance(value, str | int) and value != "" and len(str(value)) <= 60
    )
    return "  ".join(filter(None, (head, subject, details, reason)))
