"""What an executor and a command's Python processes tell each other without a message.

`processes/boot/sitecustomize.py` imports nothing of Podyard, so it repeats some of these names.
"""

import contextlib
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

#: Holds a secret and the address at which a script reaches its executor.
LINK_VARIABLE = "PODYARD_LINK"
#: Names a folder in which each process that opens its devices leaves one of the two files below.
NOTES_VARIABLE = "PODYARD_NOTES"
JOINED_FILE, ALONE_FILE = "joined", "alone"
#: Tells a template where the list of imports is.
IMPORTS_VARIABLE = "PODYARD_IMPORTS"
#: Among a job's executables: the folder of JAX's cache, and the list of what its script imports.
CACHE_FOLDER, IMPORTS_FILE = "jax-cache", "imports"


def link_text(address: str, secret: str) -> str:
    """The value of `LINK_VARIABLE`. An abstract socket's NUL is written as @."""
    return f"{secret} {address}".replace("\0", "@")


def parse_link(text: str) -> tuple[str, str]:
    """The address and the secret."""
    secret, _, address = text.partition(" ")
    return ("\0" + address[1:] if address.startswith("@") else address), secret


def without_devices(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a helper process, which must leave the chips and the link alone."""
    kept = {k: v for k, v in environment.items() if k not in (LINK_VARIABLE, NOTES_VARIABLE)}
    return kept | {"JAX_PLATFORMS": "cpu"}


def save_imports(folder: str) -> None:
    """Write down the modules that this process has imported, for a template to import next time.

    Each has its name, its file, and the changes to the environment since the one before it.
    """
    path = Path(folder, IMPORTS_FILE)
    journal = getattr(sys.modules.get("sitecustomize"), "podyard_journal", None)
    if not journal or path.exists():
        return
    entries = []
    changes: dict[str, str | None] = {}
    for name, changed in list(journal):
        changes |= changed
        spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
        if spec and spec.has_location:
            entries.append((name, spec.origin, changes))
            changes = {}
    with contextlib.suppress(OSError):
        (draft := path.with_suffix(f".{os.getpid()}")).write_text(json.dumps(entries))
        draft.rename(path)
