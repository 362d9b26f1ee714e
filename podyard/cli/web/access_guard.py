"""Keeping the page to the person who started it.

Other users of the machine can reach a loopback port, and so can any site in the user's browser.
So each request needs the token, a loopback host name, and no foreign origin. The token stays in
the URL: a cookie would also be sent to every other port of this machine.
"""

import hmac
import re

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

#: Any port will do, so that the page works through `ssh -L`.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?")
#: NiceGUI's own scripts and fonts, which it asks for with no token.
_LIBRARY = re.compile(r"/_nicegui/[\w.]+/(static|components|esm|libraries)/[\w./@-]+")
_NO_TOKEN = (
    "This page needs its token. Open the URL that `podyard web` printed.\n"
    "To follow somebody else's link, put your own port and token in it."
)
#: Vue compiles templates in the page, which takes `unsafe-eval`.
_POLICY = (
    "default-src 'self'; script-src 'self' 'unsafe-inline' 'unsafe-eval'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data:; connect-src 'self' ws://{host}; "
    "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


class AccessGuard:
    """Wraps the whole application, so that no route or socket can be added outside it."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        given = QueryParams(scope["query_string"]).get("token", "")
        has_token = hmac.compare_digest(given.encode(), self._token)
        is_library = scope["type"] == "http" and _LIBRARY.fullmatch(scope["path"])

        async def refuse(code: int, why: str) -> None:
            if scope["type"] == "websocket":
                await send({"type": "websocket.close", "code": 1008})
            else:
                await PlainTextResponse(why + "\n", code)(scope, receive, send)

        if not _LOOPBACK.fullmatch(host):
            return await refuse(403, "This page answers only to 127.0.0.1 and localhost.")
        if headers.get("origin") not in (None, f"http://{host}"):
            return await refuse(403, "This page does not answer other sites.")
        if not (has_token or is_library):
            return await refuse(403, _NO_TOKEN)

        is_withheld = False

        async def answer(message: Message) -> None:
            nonlocal is_withheld
            if message["type"] == "http.response.start":
                # NiceGUI answers a missing file with a whole page, and every page holds the token.
                if is_withheld := not has_token and message["status"] not in (200, 304):
                    await refuse(403, _NO_TOKEN)
                added = MutableHeaders(scope=message)
                added.setdefault("content-security-policy", _POLICY.format(host=host))
                added["x-content-type-options"] = "nosniff"
                added["referrer-policy"] = "same-origin"
                added["cross-origin-resource-policy"] = "same-origin"
            if not is_withheld:
                await send(message)

        return await self.app(scope, receive, answer)
