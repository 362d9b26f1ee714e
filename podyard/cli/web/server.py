"""The routes, and the server that answers them."""

import socket
from collections.abc import Callable
from importlib.resources import files

import uvicorn
from fastapi import FastAPI, Request
from nicegui import app, ui
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import PlainTextResponse, Response

from podyard.cli.web import downloads
from podyard.cli.web.access_guard import AccessGuard
from podyard.cli.web.screen import Screen, WebContext
from podyard.cli.web.screens.compare import CompareScreen
from podyard.cli.web.screens.job import JobScreen
from podyard.cli.web.screens.jobs import JobsScreen
from podyard.cli.web.screens.pods import PodsScreen
from podyard.cli.web.screens.queues import QueuesScreen
from podyard.errors import PodyardError
from podyard_proto.parsing import InvalidInput

_SCREENS: dict[str, type[Screen]] = {
    "/": JobsScreen,
    "/jobs/{job}": JobScreen,
    "/compare": CompareScreen,
    "/pods": PodsScreen,
    "/queues": QueuesScreen,
}
_ASSETS = files(__package__) / "assets"


async def serve(site: WebContext, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Answer on the socket until the process is told to stop."""
    outer = FastAPI(openapi_url=None)
    for path, kind in _SCREENS.items():
        _add_screen(site, path, kind)
    _add_downloads(site)
    ui.add_css((_ASSETS / "style.css").read_text("utf-8"), shared=True)
    ui.add_head_html(f"<script>{(_ASSETS / 'page.js').read_text('utf-8')}</script>", shared=True)
    app.config.socket_io_js_query_params["token"] = site.token
    app.on_startup(on_ready)
    ui.run_with(
        outer,
        title="Podyard",
        favicon=(_ASSETS / "icon.svg").read_text("utf-8"),
        language="en-US",
        tailwind=False,
        gzip_middleware_factory=lambda inner: GZipMiddleware(inner, compresslevel=1),
        binding_refresh_interval=None,
        reconnect_timeout=15,
        message_history_length=100,
        show_welcome_message=False,
    )
    guarded = AccessGuard(outer, site.token)
    config = uvicorn.Config(
        guarded, log_level="warning", proxy_headers=False, timeout_graceful_shutdown=1
    )
    await uvicorn.Server(config).serve([listener])


def _add_screen(site: WebContext, path: str, kind: type[Screen]) -> None:
    @ui.page(path, response_timeout=30)
    async def page(request: Request) -> None:
        await kind(site, request).open()


def _add_downloads(site: WebContext) -> None:
    @app.get("/jobs/{job}/output")
    async def output(job: str, path: str) -> Response:
        return await downloads.output(site.patient, job, path)

    @app.get("/jobs/{job}/log")
    async def log(job: str) -> Response:
        return await downloads.log(site.patient, job)

    @app.exception_handler(InvalidInput)
    @app.exception_handler(PodyardError)
    async def refused(_: Request, error: Exception) -> Response:
        code = error.code if isinstance(error, PodyardError) else "invalid"
        status = {"invalid": 400, "forbidden": 403, "not_found": 404}.get(code, 503)
        return PlainTextResponse(f"{error}\n", status)
