"""Keeping the values of a job's `env`, which may be secrets, out of what is said about the job."""

import json
from collections.abc import Mapping
from urllib.parse import quote, quote_plus

#: A shorter value is a switch such as "1" or "cpu", and may stand in any text by chance.
_SECRET_CHARS = 8


def masked(text: str, env: Mapping[str, str]) -> str:
    """The text with each value's name in place of the value, also where an error has quoted it.

    Exits and warnings are stored, and shown in the job's status, in events and in services' logs.
    """
    secrets = (
        {
            form: name
            for name, value in env.items()
            for line in map(str.strip, value.splitlines())
            if len(line) >= _SECRET_CHARS
            for form in (
                line,
                repr(line)[1:-1],
                json.dumps(line)[1:-1],
                quote(line),
                quote_plus(line),
            )
        }
        if text
        else {}
    )
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, f"${secrets[secret]}")
    return text
