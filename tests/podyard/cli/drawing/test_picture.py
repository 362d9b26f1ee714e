from xml.etree import ElementTree

import msgspec

from podyard.cli.drawing.picture import compose
from podyard.cli.drawing.svg import svg
from podyard.cli.drawing.terminal import lines
from podyard_proto import limits
from podyard_proto.inventory import HostInfo
from podyard_proto.membership import HostChanged
from support.fleets import busy_pod
from support.layout import Layout


def drawn(layout, by="job"):
    page = layout.map()
    picture = compose(page.pods, page.hosts, by)
    return "\n".join(line.plain.rstrip() for line in lines(picture, 80))


def test_the_map_by_job():
    assert drawn(busy_pod()).splitlines() == [
        "pod-0 (v5e 4x4, emulated)",
        "16 devices: 7 active, 5 free, 4 not usable; largest free slice 2x2; fragmentation 0%",
        "",
        "A A  B .",
        "A A  ~ ~",
        ". .  # #",
        ". .  # #",
        "",
        "A  wide job (ann), 4 devices: 2x2 mesh, 1.3 hops",
        "B  small job (ann), 1 device",
        ".  free",
        "~  being released",
        "#  not usable",
        "",
        "host-3: lost, silent for 30s",
    ]


def test_the_map_by_health_and_by_temperature():
    layout = busy_pod()
    assert ". .  . .\n. .  x x" in drawn(layout, "health")
    assert "w w  w w\n? ?  ? ?" in drawn(layout, "temperature")
    assert "host-0, host-1: zone zone-0 is warm: 84 °C" in drawn(layout, "temperature")


def test_a_large_pod_comes_in_pages_and_is_drawn_a_host_to_a_cell():
    layout = Layout("v4-8192")
    layout.start("j", 512)
    pages = [layout.map()]
    while pages[-1].cursor is not None:
        pages.append(layout.map(pages[-1].cursor))
    assert len(pages) > 1
    assert all(len(msgspec.json.encode(page)) < limits.MESSAGE_BYTES for page in pages)
    hosts = [host for page in pages for host in page.hosts]
    picture = compose([pod for page in pages for pod in page.pods], hosts, "job")
    grid = [line.plain for line in lines(picture, 80)][2:-2]
    assert sum(line.count("A ") for line in grid) == 512
    assert max(map(len, grid)) <= 80


def test_text_from_a_host_stays_text():
    layout = Layout([HostInfo("a", 1, kind="<script>")])
    layout.turn(HostChanged("a", "quarantined", "</title><b>\x1b]0;x\x07\uffff"))
    assert "\x1b" not in drawn(layout)
    page = layout.map()
    image = ElementTree.fromstring(svg(compose(page.pods, page.hosts, "health")))
    assert {node.tag.partition("}")[2] for node in image.iter()} == {
        "svg",
        "g",
        "rect",
        "text",
        "title",
    }
    assert "</title><b>" in image.find(".//{*}title").text
