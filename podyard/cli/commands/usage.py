import csv as csv_format
import sys
from datetime import date
from typing import Annotated, Literal

from cyclopts import Parameter

from podyard.cli.options import Json, Url
from podyard.cli.output import note, print_json, print_table, say
from podyard.client import AsyncClient
from podyard_proto.accounting import UsageRow
from podyard_proto.parsing import InvalidInput
from podyard_shared.printable import cell

_AMOUNTS = ("device_hours", "cost", "unpriced_device_hours")


async def command(
    *,
    since: Annotated[str | None, Parameter(help="The first day, as 2026-01-31, in UTC.")] = None,
    until: Annotated[str | None, Parameter(help="The last day, likewise.")] = None,
    by: Annotated[Literal["user", "queue"] | None, Parameter(help="Total by only this.")] = None,
    csv: Annotated[bool, Parameter(negative=(), show_default=False, help="Print CSV.")] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """Total device-hours and cost by user and queue. An admin sees everybody's."""
    first, last = _day(since, "--since"), _day(until, "--until")
    if first and last and first > last:
        raise InvalidInput(f"--since {first} is after --until {last}")
    if csv and json:
        raise InvalidInput("give --csv or --json, not both")
    async with AsyncClient(url) as client:
        keys = (by,) if by else ("user", "queue")
        totals = _totals(await client.usage(first, last), keys)
    if json:
        columns = (*keys, *_AMOUNTS)
        print_json([dict(zip(columns, (*k, *v), strict=True)) for k, v in totals.items()])
    elif csv:
        writer = csv_format.writer(sys.stdout, lineterminator="\n")
        writer.writerow((*keys, *_AMOUNTS))
        for names, amounts in totals.items():
            writer.writerow((*map(cell, names), *(f"{amount:.6f}" for amount in amounts)))
    elif totals:
        _print_table(keys, totals)
    else:
        say("No job has held a device" + (" on those days." if first or last else "."))


def _day(text: str | None, flag: str) -> date | None:
    try:
        return None if text is None else date.fromisoformat(text)
    except ValueError:
        raise InvalidInput(f"{flag}: {text!r} is not a day such as 2026-01-31") from None


def _totals(rows: list[UsageRow], keys: tuple[str, ...]) -> dict[tuple[str, ...], list[float]]:
    totals: dict[tuple[str, ...], list[float]] = {}
    for row in rows:
        amounts = totals.setdefault(tuple(getattr(row, key) for key in keys), [0.0] * 3)
        for at, name in enumerate(_AMOUNTS):
            amounts[at] += getattr(row, name)
    return dict(sorted(totals.items()))


def _print_table(keys: tuple[str, ...], totals: dict[tuple[str, ...], list[float]]) -> None:
    overall = [sum(column) for column in zip(*totals.values(), strict=True)]
    rows = list(totals.items())
    if len(rows) > 1:
        rows.append((("(all)", "")[: len(keys)], overall))
    print_table(
        (*keys, "device-hours", "cost"),
        (
            (*names, f"{hours:,.3f}", f"{cost:,.2f}" if cost or not unpriced else "-")
            for names, (hours, cost, unpriced) in rows
        ),
    )
    if overall[2]:
        note(f"The cost leaves out {overall[2]:,.3f} device-hours on hosts with no price.")
