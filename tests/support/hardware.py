"""Hardware and cloud services that are not here: sysfs trees, and a metadata service."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from podyard_layout.emulation import emulate
from podyard_layout.meshes import arrange
from podyard_proto.hosts import Generation, Member, Peer
from podyard_proto.layout import HostMapped
from podyard_shared.fleet import Fleet, Need

PCI_IDS = {
    "v2": ("0x0027", "0x004e"),
    "v3": ("0x0027", "0x004f"),
    "v4": ("0x005e", "0x0050"),
    "v5p": ("0x0062", "0x00ad"),
    "v5e": ("0x0063", "0x00af"),
    "v6e": ("0x006f", "0x00d1"),
    "v7x": ("0x0076", "0x00f2"),
}

#: Stands in for libtpu in the probe: four CPU devices, given the coordinates in a file.
FAKE_CHIPS = """
    import json, os, pathlib, time, types

    here = pathlib.Path(__file__).parent
    (here / "seen.json").write_text(json.dumps({"pid": os.getpid(), **os.environ}))
    chips = json.loads((here / "chips.json").read_text())
    if chips == "a host is missing":
        time.sleep(600)
    if chips == "busy":
        print("TPU initialization failed: Device or resource busy", flush=True)
        os._exit(1)
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    import jax
    jax.local_devices = lambda: [types.SimpleNamespace(coords=at) for at in chips]
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def add_pci(root, address, vendor, device, subsystem="0x0000", category="0xff0000", group=None):
    folder = root / "sys/bus/pci/devices" / address
    files = {"vendor": vendor, "device": device, "subsystem_device": subsystem, "class": category}
    for name, text in files.items():
        write(folder / name, text)
    if group is not None:
        (folder / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{group}")
        write(root / f"dev/vfio/{group}", "")


def add_tpus(root, kind, chips=4):
    """Beside them is Google's network card, in IOMMU group 0. Returns the chips' nodes."""
    add_pci(root, "0000:00:01.0", "0x1ae0", "0x0042", category="0x020000", group=0)
    nodes = []
    for chip in range(chips):
        for function in range(2 if kind == "v7x" else 1):
            group = None if kind in ("v2", "v3", "v4") else 7 + len(nodes)
            address = f"0000:00:{chip + 4:02x}.{function}"
            add_pci(root, address, "0x1ae0", *PCI_IDS[kind], group=group)
            nodes.append(root / (f"dev/vfio/{group}" if group else f"dev/accel{chip}"))
            write(nodes[-1], "")
    return nodes


class MetadataService(ThreadingHTTPServer):
    """`values` is by key under instance/. A number is a status to answer with."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.values = {"preempted": "FALSE", "maintenance-event": "NONE"}
        self.asked = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def describe(self, accelerator_type, hosts, worker, **tpu_env):
        endpoints = (f"unknown:unknown:127.0.1.{n + 1}" for n in range(hosts))
        attributes = {
            "accelerator-type": accelerator_type,
            "agent-worker-number": str(worker),
            "instance-id": "demo-slice",
            "worker-network-endpoints": ",".join(endpoints),
            "tpu-env": "".join(f"{k}: '{v}'\n" for k, v in ({"EMPTY": ""} | tpu_env).items()),
        }
        self.values |= {f"attributes/{key}": value for key, value in attributes.items()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        key = self.path.removeprefix("/computeMetadata/v1/instance/").partition("?")[0]
        self.server.asked.append(key)
        value = self.server.values.get(key, 404)
        if self.headers["Metadata-Flavor"] != "Google":
            value = 403
        self.send_response(value if isinstance(value, int) else 200)
        self.end_headers()
        # An error's page must never be read as a value.
        self.wfile.write(b"TRUE" if isinstance(value, int) else value.encode())

    def log_message(self, *_):
        pass


def placements(pod, workers, pods=1, **need):
    """Fills emulated pods with one job after another; yields each generation and its hosts."""
    fleet = Fleet()
    for info in emulate(pod, pods):
        fleet.update(HostMapped(info, True, ""))
    while shares := fleet.find(Need(**need), workers):
        fleet.take(shares)
        ranked, geometry = arrange(fleet, shares)
        members = tuple(
            Member(share, Peer(share.host, f"127.0.1.{int(share.host[5:]) + 1}", 0))
            for share in ranked
        )
        yield Generation(1, members, 9000, geometry), [fleet.info(s.host) for s in ranked]
