"""The map as lines of text."""

from collections.abc import Iterator
from itertools import zip_longest

from rich.text import Text

from podyard.cli.drawing.picture import ChipStyle, Picture, Tile
from podyard.cli.output import printable

#: A pod of more hosts is drawn with a cell for each host, not for each chip.
_DETAILED_HOSTS = 64
_GAP = Text("   ")


def lines(picture: Picture, width: int) -> Iterator[Text]:
    for pod in picture.pods:
        yield Text(printable(pod.title), "bold")
        yield Text(pod.summary)
        if pod.layers:
            by_chip = sum(len(row) for layer in pod.layers for row in layer) <= _DETAILED_HOSTS
            yield Text("" if by_chip else "Each cell is a host.")
            panels = [_layer(layer, by_chip) for layer in pod.layers]
            if panels[1:]:
                panels = [[Text(f"z={z}", "dim"), *panel] for z, panel in enumerate(panels)]
            yield from _side_by_side(panels, width)
        if pod.loose:
            longest = max(len(tile.name) for tile in pod.loose)
            rows = [Text(f"{tile.name:{longest}} ") + _cells(tile.chips) for tile in pod.loose]
            yield Text()
            yield from _side_by_side([rows[at : at + 16] for at in range(0, len(rows), 16)], width)
    for mark in picture.legend:
        yield _cells((mark,)) + Text(f" {mark.meaning}")
    if picture.notes:
        yield Text()
        yield from (Text(printable(note)) for note in picture.notes)


def _layer(rows: list[list[Tile]], by_chip: bool) -> list[Text]:
    if not by_chip:
        return [_cells(tuple(max(t.chips, key=t.chips.count) for t in row)) for row in rows]
    return [
        Text(" ").join(_cells(tile.chips[first : first + 2]) for tile in row)
        for row in rows
        for first in (0, 2)
    ]


def _cells(marks: tuple[ChipStyle, ...]) -> Text:
    return Text.assemble(*((f"{mark.symbol} ", f"#1d2430 on {mark.colour}") for mark in marks))


def _side_by_side(panels: list[list[Text]], width: int) -> Iterator[Text]:
    each = max(len(line) for panel in panels for line in panel)
    across = max(1, (width + len(_GAP)) // (each + len(_GAP)))
    for first in range(0, len(panels), across):
        for row in zip_longest(*panels[first : first + across], fillvalue=Text()):
            yield _GAP.join(line + Text(" " * (each - len(line))) for line in row)
        yield Text()
