"""Keeping secrets out of what is said about a job.

Exits and warnings are shown in statuses, events and services' logs, so every value of the job's
`env` is masked in them. Its own log is for its user, and only its `secrets` are masked there.
"""

import codecs
import json
import re
from collections.abc import Collection, Hashable, Mapping
from urllib.parse import quote, quote_plus

from podyard_proto import limits

#: A shorter value is a switch such as "1" or "cpu", and may stand in any text by chance.
_SECRET_CHARS = 8
#: So much of a secret's start may stay at the end of a line that was cut, lest any letter match.
_HARMLESS_CHARS = 3


def masked(text: str, env: Mapping[str, str], secrets: Collection[str] = ()) -> str:
    """The text with each value's name in place of the value, also where an error has quoted it.

    The values named in `secrets` are masked however short they are.
    """
    return _Forms(env, secrets).mask(text) if text else text


class LogMasker:
    """Masks a job's `secrets` in the lines of its log, also where a long line is cut inside one."""

    def __init__(self, env: Mapping[str, str], secrets: Collection[str]) -> None:
        self._forms = _Forms({name: env.get(name, "") for name in secrets}, secrets)
        #: For each source that is in the middle of a long line: the rest of the secret that its
        #: last piece ended in, if any, and that secret's name.
        self._unfinished: dict[Hashable, tuple[str, str]] = {}

    def mask(self, text: str, source: Hashable) -> str:
        if not self._forms.names:
            return text
        is_full = len(text.encode()) >= limits.LOG_LINE_BYTES
        is_cut = is_full or source in self._unfinished
        rest, name = self._unfinished.pop(source, ("", ""))
        if rest and text.startswith(rest):
            text = f"${name}{text[len(rest) :]}"
        text = self._forms.mask(text)
        if is_full:
            self._unfinished[source] = "", ""
        if is_cut and (begun := self._forms.begun_at_end(text)):
            length, form = begun
            self._unfinished[source] = form[length:], self._forms.names[form]
            if length > _HARMLESS_CHARS:
                text = f"{text[:-length]}${self._forms.names[form]}"
        return text


class StreamMasker:
    """Masks secrets in bytes that come in pieces, and leaves every other byte as it is."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._forms = _Forms(secrets, secrets)
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        #: The end of the last piece, for as long as it may be the start of a secret.
        self._held = ""

    def mask(self, data: bytes) -> bytes:
        """An empty piece is the end of the stream."""
        if not self._forms.names:
            return data
        text = self._forms.mask(self._held + self._decoder.decode(data, final=not data))
        begun = self._forms.begun_at_end(text) if data else None
        cut = len(text) - (begun[0] if begun else 0)
        self._held = text[cut:]
        return text[:cut].encode(errors="surrogateescape")


class _Forms:
    """The ways in which some values may be written, each with its variable's name."""

    def __init__(self, env: Mapping[str, str], secrets: Collection[str]) -> None:
        self.names = {
            form: name
            for name, value in env.items()
            for line in filter(None, map(str.strip, value.splitlines()))
            if len(line) >= _SECRET_CHARS or (name in secrets and line == value.strip())
            for form in (
                line,
                repr(line)[1:-1],
                json.dumps(line)[1:-1],
                quote(line),
                quote(line, safe=""),
                quote_plus(line),
            )
        }
        longest_first = sorted(self.names, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))

    def mask(self, text: str) -> str:
        if not self.names:
            return text
        return self._pattern.sub(lambda found: f"${self.names[found[0]]}", text)

    def begun_at_end(self, text: str) -> tuple[int, str] | None:
        """The longest start of a form with which the text ends: its length, and the form."""
        starts = ((n, form) for form in self.names for n in range(1, min(len(form), len(text) + 1)))
        return max(((n, form) for n, form in starts if text.endswith(form[:n])), default=None)
