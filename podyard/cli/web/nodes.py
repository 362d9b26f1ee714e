"""Describing a page as plain values, and changing the browser's page to match.

Only what differs is sent, so the focus, a selection and a scroll position survive each refresh.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from nicegui import ui
from nicegui.elements.mixins.text_element import TextElement
from nicegui.events import GenericEventArguments

from podyard_shared.printable import printable


class On(NamedTuple):
    """What an event does: `script` runs in the browser, and what it emits is passed to `call`."""

    call: Callable[..., Any] | None
    script: str = "() => emit()"


class Node(NamedTuple):
    """One HTML element, or with the tag `chart`, a chart."""

    tag: str
    classes: tuple[str, ...]
    text: str
    children: tuple["Node", ...]
    attributes: dict[str, Any]
    events: Mapping[str, On]
    #: Tells it from its siblings when they come and go.
    key: object


#: What is false is left out, so a child may be written as `condition and node`.
Child: TypeAlias = "Node | str | bool | Iterable[Child] | None"


def h(
    selector: str,
    *content: Child,
    on: Mapping[str, On] | None = None,
    key: object = None,
    **attributes: Any,
) -> Node:
    """A node, such as `h("a.quiet", "Jobs", href="/")`. Without a tag it is a `div`."""
    tag, *classes = selector.split(".")
    parts = list(_flat(content))
    text = printable(parts.pop(0)) if parts and isinstance(parts[0], str) else ""  # type: ignore[arg-type]
    return Node(
        tag or "div",
        tuple(filter(None, classes)),
        text,
        tuple(h("span", part) if isinstance(part, str) else part for part in parts),
        {name.replace("_", "-"): value for name, value in attributes.items() if value is not None},
        on or {},
        key,
    )


def _flat(content: Iterable[Child]) -> Iterator[Node | str]:
    for child in content:
        if child and isinstance(child, Node | str):
            yield child
        elif child and child is not True:
            yield from _flat(child)


class Drawn:
    """A node and the element that shows it. The element is made in NiceGUI's current slot."""

    def __init__(self, node: Node) -> None:
        self.element = ui.echart({}) if node.tag == "chart" else TextElement(tag=node.tag, text="")
        self._node = node._replace(classes=(), attributes={})
        self._children: dict[object, Drawn] = {}
        for name, event in node.events.items():
            self.element.on(name, self._handler(name), js_handler=event.script)
        self.show(node)

    def show(self, node: Node) -> None:
        element, old, self._node = self.element, self._node, node
        if isinstance(element, TextElement) and element.text != node.text:
            element.text = node.text
        if node.classes != old.classes:
            element.classes(add=" ".join(node.classes), remove=" ".join(old.classes))
        if node.attributes != old.attributes:
            for name in old.attributes.keys() - node.attributes.keys():
                del element.props[name]
            element.props.update(node.attributes)
        if node.children or self._children:
            self._show_children(node.children)

    def _show_children(self, nodes: tuple[Node, ...]) -> None:
        before, self._children = self._children, {}
        order = list(before)
        seen: dict[object, int] = {}
        for node in nodes:
            kind = node.key, node.tag, node.classes[:1], *node.events
            seen[kind] = seen.get(kind, 0) + 1
            if child := before.pop((kind, seen[kind]), None):
                child.show(node)
            else:
                with self.element:
                    child = Drawn(node)
            self._children[kind, seen[kind]] = child
        for gone in before.values():
            self.element.remove(gone.element)
        if order != list(self._children):
            self.element.default_slot.children[:] = [c.element for c in self._children.values()]
            self.element.update()

    def _handler(self, name: str) -> Callable[[GenericEventArguments], Any]:
        """A listener stays for the element's life, and calls whatever its newest node says."""

        def handle(event: GenericEventArguments) -> Any:
            if call := self._node.events[name].call:
                return call() if event.args == [] else call(event.args)
            return None

        return handle
