import importlib.util
import os
import secrets
import socket
import sys
import threading
import webbrowser
from typing import Annotated

from cyclopts import Parameter

from podyard.cli.options import Json, Url
from podyard.cli.output import note, print_json, say
from podyard.client import AsyncClient
from podyard.errors import PodyardError
from podyard_proto.parsing import InvalidInput

#: A screen calls itself stale once the cluster has been silent for so long.
_STALE_S = 3.0


async def command(
    *,
    port: int = 0,
    browser: Annotated[bool, Parameter(show_default=False)] = True,
    url: Url = None,
    json: Json = False,
) -> None:
    """Open a page with your jobs, their curves and logs, the pods and the queues.

    Parameters
    ----------
    port
        The port on 127.0.0.1; with 0, any free one.
    browser
        With --no-browser, only print the page's URL.
    """
    if not 0 <= port <= 65535:
        raise InvalidInput(f"--port must be from 0 to 65535, not {port}")
    if not importlib.util.find_spec("nicegui"):
        raise PodyardError(
            "the page needs the extra `web`: in Podyard's folder, pip install '.[web]'"
        )
    async with AsyncClient(url, timeout=_STALE_S) as client, AsyncClient(url) as patient:
        with _listen(port) as listener:
            from podyard.cli.web.screen import WebContext
            from podyard.cli.web.server import serve

            site = WebContext(client, patient, secrets.token_urlsafe(24))
            address = f"http://127.0.0.1:{listener.getsockname()[1]}{site.url('/')}"

            def announce() -> None:
                print_json({"url": address}) if json else say(address)
                note("Whoever has this URL acts as you. To stop the page: Ctrl-C")
                if browser and _has_screen():
                    threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()

            await serve(site, listener, announce)


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        why = os.strerror(error.errno or 0).lower()
        raise PodyardError(f"cannot listen on port {port}: {why}; try another --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _has_screen() -> bool:
    """Without one, Python would start a text browser in this terminal."""
    names = "DISPLAY", "WAYLAND_DISPLAY", "BROWSER"
    return sys.platform != "linux" or any(map(os.environ.get, names))
