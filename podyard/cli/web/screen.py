"""What every screen has: a frame, a URL, feeds that keep it current, questions and notices."""

import asyncio
import contextlib
import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, NamedTuple
from urllib.parse import urlencode

from fastapi import Request
from nats.aio.msg import Msg
from nicegui import background_tasks, ui

from podyard.cli.bulk_actions import effect
from podyard.cli.web.nodes import Child, Drawn, Node, On, h
from podyard.cli.web.parts import button, empty
from podyard.client import AsyncClient
from podyard.client.many_jobs import Order
from podyard.errors import PodyardError
from podyard_proto import subjects
from podyard_proto.parsing import InvalidInput
from podyard_shared.bus import BUS_ERRORS
from podyard_shared.wording import counted

log = logging.getLogger(__name__)

_PLACES = {"Jobs": "/", "Compare": "/compare", "Pods": "/pods", "Queues": "/queues"}
_KEYS = {
    "/": "Search",
    "j  k": "Next and previous row",
    "x": "Select the row",
    "Enter": "Open the row",
    "1 to 4": "Jobs, Compare, Pods, Queues",
    "t": "Light or dark",
    "?": "These keys",
}
#: The page is sent without its data if that takes longer.
_FIRST_S = 0.7
_NOTICE_S = 6.0
#: A feed rests for this many times as long as it read, so an open page costs the cluster little.
_REST = 3.0
_HIDDEN_EVERY_S = 30.0
_PLAIN_CLICK = (
    "e => { if (!(e.ctrlKey || e.metaKey || e.shiftKey)) { e.preventDefault(); emit() } }"
)
_ANSWER = """e => emit({agreed: e.target.returnValue == 'yes',
    fields: Object.fromEntries(new FormData(e.target.firstElementChild))})"""


class WebContext(NamedTuple):
    """What all screens share."""

    #: It gives up within seconds, so that a screen soon says that it is stale.
    client: AsyncClient
    #: For orders and downloads, which should outlast a restart of the bus.
    patient: AsyncClient
    token: str

    def url(self, path: str, /, **query: object) -> str:
        given = {name: value for name, value in query.items() if value not in (None, "")}
        return f"{path}?{urlencode(given | {'token': self.token}, safe=',')}"


class Feed:
    """One thing that a screen reads again and again. `read` returns true if there is more now."""

    def __init__(
        self,
        read: Callable[[], Awaitable[bool | None]],
        every: float,
        *,
        follows_jobs: bool = False,
    ) -> None:
        self.read, self.every, self.follows_jobs = read, every, follows_jobs
        self.due, self.tried = asyncio.Event(), asyncio.Event()
        self.reading: asyncio.Task[bool | None] | None = None
        #: Why its last reading failed: the cluster was away, or it refused.
        self.outage = self.refusal = ""
        self.read_at: float | None = None
        self.took = 0.0


class Question(NamedTuple):
    """What is asked before an order is given. `act` gets the fields, and says what came of it."""

    title: str
    body: Child
    verb: str = ""
    act: Callable[[dict[str, str]], Awaitable[str]] | None = None
    is_grave: bool = False


class Screen(ABC):
    """One browser tab's view of the cluster. All that picks the view is in `query`, and its URL."""

    #: Its place in the navigation.
    place: ClassVar[str]

    def __init__(self, site: WebContext, request: Request) -> None:
        self.site, self.client = site, site.client
        self.path, self.path_params = request.url.path, request.path_params
        self.query = {name: text for name, text in request.query_params.items() if name != "token"}
        self._tab = ui.context.client
        self._feeds: list[Feed] = []
        self._question: Question | None = None
        #: Its text, whether it tells of a failure, and when it was given.
        self._notice: tuple[str, bool, float] | None = None
        self._is_hidden = False

    @abstractmethod
    def feeds(self) -> list[Feed]: ...

    @abstractmethod
    def view(self) -> Child:
        """What the feeds have found; nothing if they have yet to find it."""

    def title(self) -> str:
        return self.place

    async def open(self) -> None:
        self._feeds = self.feeds()
        self._root = Drawn(self._frame())
        work = [self._hear_jobs(), *map(self._keep_reading, self._feeds)]
        tasks = [background_tasks.create(one) for one in work]
        self._tab.on_delete(lambda: [task.cancel() for task in tasks])
        # NiceGUI keeps a closed tab for a while, in case it comes back.
        self._tab.on_disconnect(lambda: self._set_hidden(True))
        self._tab.on_connect(lambda: self._set_hidden(False))
        ui.on("visibility", lambda event: self._set_hidden(event.args))
        ui.on("help", self._show_keys)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_S):
                for feed in self._feeds:
                    await feed.tried.wait()

    def draw(self) -> None:
        if not self._tab.is_deleted:
            self._root.show(self._frame())
            if self._tab.title != (title := f"{self.title()} · Podyard"):
                with self._tab:
                    ui.page_title(title)

    def number(self, name: str) -> int | None:
        """A count in the query, if it is one."""
        text = self.query.get(name, "")
        return int(text) if text.isdecimal() and len(text) < 10 else None

    def go(self, *, replace: bool = False, **changes: object) -> None:
        """Change the query, and so the URL, and read again."""
        merged = self.query | changes
        self.query = {name: str(value) for name, value in merged.items() if value not in (None, "")}
        url = json.dumps(self.site.url(self.path, **self.query))
        self._tab.run_javascript(f"history.{'replace' if replace else 'push'}State(0, '', {url})")
        self.refresh()

    def leave(self, path: str) -> None:
        self._tab.open(self.site.url(path))

    def refresh(self) -> None:
        """Read everything now. A reading under way answers an earlier question, so it is ended."""
        for feed in self._feeds:
            feed.due.set()
            if feed.reading:
                feed.reading.cancel()
        self.draw()

    def link(self, selector: str, content: Child, to: dict[str, Any], **attributes: Any) -> Node:
        """A link to this screen with a changed query, which is followed without a new page."""
        href = self.site.url(self.path, **(self.query | to))
        on = {"click": On(lambda: self.go(**to), _PLAIN_CLICK)}
        return h(f"a{selector}", content, href=href, on=on, **attributes)

    def choices(
        self, name: str, options: dict[str, str], selector: str = ".choices", **also: Any
    ) -> Node:
        """Links that set one name of the query to each of some values; "" is the default."""
        chosen = self.query.get(name, "") if self.query.get(name) in options else ""
        return h(
            f"nav{selector}",
            (
                self.link("", label, {name: value} | also, aria_current=value == chosen or None)
                for value, label in options.items()
            ),
            aria_label=name,
        )

    def ask(self, question: Question) -> None:
        self._question = question
        self.draw()

    async def attempt(self, order: Awaitable[str]) -> None:
        """Give an order, and show what came of it."""
        self._tell("Asking the cluster…")
        try:
            self._tell(await order)
        except (PodyardError, InvalidInput, TimeoutError) as error:
            self._tell(str(error), is_failure=True)
        self.refresh()

    def steering(
        self, order: Order, jobs: dict[str, str], done: Callable[[], None] | None = None
    ) -> Node:
        """A button that steers jobs or sweeps, which are given with a description of each."""

        async def act(_: object = None) -> str:
            statuses, refused, skipped = await self.site.patient.steer(order, jobs)
            if done:
                done()
            taken = [job for job in statuses if job.job_id not in (*refused, *skipped)]
            told = [f"{job.name} ({job.job_id}) {effect(order, job)}" for job in taken]
            told += [f"{counted(len(skipped), 'job')} had ended already"] if skipped else []
            if refused:
                raise PodyardError(_first([*refused.values(), *told]))
            return _first(told)

        if order == "resume":
            return button("Resume", lambda: self.attempt(act()))
        warning = {
            "cancel": "A cancelled job cannot be resumed. Its checkpoints and outputs stay.",
            "pause": "A paused job gives up its devices. A command that cannot resume starts over.",
        }[order]
        body = h("pre.names", _first(list(jobs.values()), 10)), h("p", warning)
        verb, what = order.title(), "this job" if len(jobs) == 1 else "these jobs"
        what = "these jobs" if any(job.startswith("s-") for job in jobs) else what
        question = Question(f"{verb} {what}?", body, f"{verb} {what}", act, order == "cancel")
        return button(verb, lambda: self.ask(question), "danger" if order == "cancel" else "")

    async def _keep_reading(self, feed: Feed) -> None:
        while True:
            feed.due.clear()
            began, more = time.monotonic(), False
            feed.reading = reading = asyncio.ensure_future(feed.read())
            try:
                await asyncio.wait([reading])
            finally:
                reading.cancel()
            if reading.cancelled():
                continue
            try:
                more = bool(reading.result())
                feed.outage, feed.refusal, feed.read_at = "", "", time.time()
            except (PodyardError, InvalidInput, *BUS_ERRORS) as error:
                code = getattr(error, "code", "invalid" if isinstance(error, InvalidInput) else "")
                is_outage = code in ("", "unavailable", "unreachable")
                why = str(error) or "the cluster is silent"
                feed.outage, feed.refusal = (why, "") if is_outage else ("", why)
            except Exception as error:  # A feed that ended would leave an old picture called live.
                log.exception("a feed failed")
                feed.refusal = f"Part of this screen could not be read: {error!r}"
            feed.took = 0 if feed.outage else time.monotonic() - began
            self.draw()
            feed.tried.set()
            if not more:
                await self._rest(feed)

    async def _rest(self, feed: Feed) -> None:
        rest = 0.5 if feed.outage else max(feed.every, feed.took * _REST)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(rest, _HIDDEN_EVERY_S) if self._is_hidden else rest):
                await feed.due.wait()

    async def _hear_jobs(self) -> None:
        """Read at once when a job changes state, but at most a few times a second."""
        changed = asyncio.Event()

        async def on_change(_: Msg) -> None:
            changed.set()

        user = subjects.ANY if self.client.user == subjects.ADMIN else self.client.user
        with contextlib.suppress(PodyardError, *BUS_ERRORS):  # The feeds still read by the clock.
            bus = await self.client.bus()
            subscription = await bus.subscribe(subjects.job(user, subjects.ANY), cb=on_change)
            try:
                while await changed.wait():
                    changed.clear()
                    for feed in self._feeds:
                        if feed.follows_jobs and not self._is_hidden:
                            feed.due.set()
                    await asyncio.sleep(
                        0.3 + max([0, *(f.took for f in self._feeds if f.follows_jobs)])
                    )
            finally:
                with contextlib.suppress(*BUS_ERRORS):
                    await subscription.unsubscribe()

    def _set_hidden(self, is_hidden: bool) -> None:
        was_hidden, self._is_hidden = self._is_hidden, is_hidden
        if was_hidden and not is_hidden:
            self.refresh()

    def _tell(self, text: str, *, is_failure: bool = False) -> None:
        self._notice = (text, is_failure, time.monotonic()) if text else None
        self.draw()

    def _show_keys(self) -> None:
        keys = h(
            "dl.facts", ((h("dt", h("kbd", key)), h("dd", does)) for key, does in _KEYS.items())
        )
        self.ask(Question("Keys", keys))

    async def _answered(self, answer: dict[str, Any]) -> None:
        question, self._question = self._question, None
        self.draw()
        if question and question.act and answer["agreed"]:
            await self.attempt(question.act(answer["fields"]))

    def _frame(self) -> Node:
        away = [feed for feed in self._feeds if feed.outage]
        refusals = list(dict.fromkeys(feed.refusal for feed in self._feeds if feed.refusal))
        if view := self.view():
            view = (h(".banner.bad", why, role="alert") for why in refusals), view
        elif refusals:
            back = h("a", "All jobs", href=self.site.url("/"))
            view = h("section.card", empty("Nothing to show", refusals[0], back))
        return h(
            ".app" + (".stale" if away else ""),
            self._header(bool(away)),
            bool(away) and _stale_banner(away),
            h("main", view or h(".loading", "Waiting for the cluster…")),
            self._question and self._dialog(self._question),
            h(".notices", self._shown_notice(), role="status"),
        )

    def _header(self, is_stale: bool) -> Node:
        url = self.site.url
        places = (
            h("a", name, href=url(path), aria_current="page" if name == self.place else None)
            for name, path in _PLACES.items()
        )
        return h(
            "header.top",
            h("a.brand", h("i.logo"), "Podyard", href=url("/")),
            h("nav.places", places, aria_label="Screens"),
            h("span.pulse", "Stale" if is_stale else "Live"),
            h("span.quiet", self.client.user, title="You act as this user"),
            h("button.plain", "Keys", on={"click": On(self._show_keys)}),
            h("button.plain", "Theme", on={"click": On(None, "() => switchTheme()")}),
        )

    def _dialog(self, question: Question) -> Node:
        close = {"click": On(None, "e => e.target.closest('dialog').close()")}
        way_out = "Go back" if question.act else "Close"
        buttons = (
            h("button", way_out, type="button", autofocus=question.is_grave or None, on=close),
            bool(question.act)
            and h("button.primary" + ".danger" * question.is_grave, question.verb, value="yes"),
        )
        form = h(
            "form", h("h2", question.title), question.body, h("footer", buttons), method="dialog"
        )
        opens: dict[str, Any] = {":onVnodeMounted": "node => node.el.showModal()"}
        on = {"close": On(self._answered, _ANSWER)}
        return h("dialog", form, on=on, aria_label=question.title, key=question.title, **opens)

    def _shown_notice(self) -> Child:
        if not self._notice:
            return None
        text, is_failure, given_at = self._notice
        if not is_failure and time.monotonic() - given_at > _NOTICE_S:
            return None
        dismiss = button("Dismiss", lambda: self._tell(""), "plain")
        return h(".notice" + ".bad" * is_failure, h("span", text), dismiss)


def _stale_banner(away: Sequence[Feed]) -> Node:
    times = [feed.read_at for feed in away if feed.read_at]
    since = (
        f"This is how it was at {time.strftime('%X', time.localtime(max(times)))}. "
        if times
        else ""
    )
    text = f"{since}The page will recover by itself ({away[0].outage})."
    return h(".banner.outage", h("b", "Stale"), h("span", text), role="alert")


def _first(lines: Sequence[str], most: int = 4) -> str:
    more = [f"and {len(lines) - most:,} more"] if lines[most:] else []
    return "\n".join([*lines[:most], *more])
