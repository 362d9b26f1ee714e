"""The map as an SVG image. Pointing at a host shows what is known of it."""

import textwrap
from xml.etree.ElementTree import Element, SubElement, tostring

from podyard.cli.drawing.picture import ChipStyle, Picture, PodPicture, Tile
from podyard.cli.output import printable

_WIDTH = 760
_MARGIN = 20
_LINE = 20
_GAP = 4
#: About the width of a character.
_CHARACTER = 7
_INK, _FAINT = "#1d2430", "#5b6573"


def svg(picture: Picture) -> str:
    canvas = _Canvas()
    for pod in picture.pods:
        canvas.pod(pod)
    for mark in picture.legend:
        canvas.chip(canvas.root, mark, _MARGIN, canvas.y, 16)
        canvas.line(mark.meaning, indent=24)
    canvas.y += _LINE // 2 if picture.notes else 0
    for note in picture.notes:
        for line in textwrap.wrap(note, (_WIDTH - 2 * _MARGIN) // _CHARACTER):
            canvas.line(line, fill=_FAINT)
    width, height = canvas.right + _MARGIN, canvas.y + _MARGIN
    canvas.root.attrib |= _text(width=width, height=height, viewBox=f"0 0 {width} {height}")
    return tostring(canvas.root, encoding="unicode") + "\n"


class _Canvas:
    """An SVG document that is drawn from the top down. `y` is where the next line goes."""

    def __init__(self) -> None:
        style = _text(font_family="sans-serif", font_size=13, fill=_INK)
        self.root = Element("svg", style, xmlns="http://www.w3.org/2000/svg")
        SubElement(self.root, "rect", width="100%", height="100%", fill="#ffffff")
        self.y, self.right = _MARGIN, 0

    def pod(self, pod: PodPicture) -> None:
        self.line(pod.title, font_weight="bold", font_size=15)
        self.line(pod.summary, fill=_FAINT)
        self.y += _GAP
        if pod.layers:
            self._grid(pod.layers)
        if pod.loose:
            self._list(pod.loose)
        self.y += _LINE // 2

    def line(self, words: str, indent: int = 0, **style: object) -> None:
        self._label(words, _MARGIN + indent, self.y, **style)
        self.y += _LINE

    def chip(self, parent: Element, mark: ChipStyle, x: int, y: int, side: int) -> None:
        box = _text(x=x, y=y, width=side - 1, height=side - 1, rx=side // 8, fill=mark.colour)
        SubElement(parent, "rect", box, **({} if mark.symbol.strip() else {"stroke": "#d5dae1"}))
        if side >= 12 and mark.symbol not in ". ":
            at = _text(x=x + (side - 1) / 2, y=y + side * 0.7, font_size=side * 0.6)
            SubElement(parent, "text", at | {"text-anchor": "middle"}).text = mark.symbol
        self.right = max(self.right, x + side)

    def _grid(self, layers: list[list[list[Tile]]]) -> None:
        columns, rows = len(layers[0][0]), len(layers[0])
        hosts = columns * rows * len(layers)
        side = 28 if hosts <= 16 else 20 if hosts <= 64 else 12 if hosts <= 256 else 6
        pitch, caption = 2 * side + max(1, side // 6), _LINE if layers[1:] else 0
        width, height = columns * pitch + _LINE, rows * pitch + caption + _LINE // 2
        across = max(1, (_WIDTH - _MARGIN) // width)
        for z, layer in enumerate(layers):
            left, top = _MARGIN + z % across * width, self.y + z // across * height
            if caption:
                self._label(f"z={z}", left, top, fill=_FAINT)
            for y, row in enumerate(layer):
                for x, tile in enumerate(row):
                    self._tile(tile, left + x * pitch, top + caption + y * pitch, side, 2)
        self.y += -(-len(layers) // across) * height

    def _list(self, tiles: list[Tile]) -> None:
        names = max(len(tile.name) for tile in tiles) * _CHARACTER + 3 * _GAP
        width = names + max(len(tile.chips) for tile in tiles) * _LINE + _LINE
        across = max(1, (_WIDTH - _MARGIN) // width)
        for number, tile in enumerate(tiles):
            left = _MARGIN + number % across * width
            top = self.y + number // across * (_LINE + _GAP)
            self._label(tile.name, left, top)
            self._tile(tile, left + names, top, _LINE, len(tile.chips))
        self.y += -(-len(tiles) // across) * (_LINE + _GAP) + _GAP

    def _tile(self, tile: Tile, x: int, y: int, side: int, across: int) -> None:
        group = SubElement(self.root, "g")
        if tile.name:
            SubElement(group, "title").text = printable(f"{tile.name}: {tile.about}")
        for number, mark in enumerate(tile.chips):
            self.chip(group, mark, x + number % across * side, y + number // across * side, side)

    def _label(self, words: str, x: int, y: int, **style: object) -> None:
        SubElement(self.root, "text", _text(x=x, y=y + 13, **style)).text = printable(words)
        self.right = max(self.right, x + len(words) * _CHARACTER)


def _text(**attributes: object) -> dict[str, str]:
    return {
        name.replace("_", "-"): f"{value:g}" if isinstance(value, float) else str(value)
        for name, value in attributes.items()
    }
