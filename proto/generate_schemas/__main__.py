"""python -m generate_schemas [write|check|release]

`released.json` is the AsyncAPI document as it was last released, and only `release` changes it.
"""

import argparse
import json
import sys
from pathlib import Path

from generate_schemas import documents
from generate_schemas.compatibility import breaks

FOLDER = Path(__file__).parents[1] / "schemas"


def main(action: str, folder: Path = FOLDER) -> list[str]:
    """Returns what is wrong."""
    document, released = documents.asyncapi(), folder / "released.json"
    is_first = action == "release" and not released.exists()
    if broken := [] if is_first else breaks(json.loads(released.read_text()), document):
        return ["this change would break programs that were written for v1:", *broken]
    files = {"asyncapi.json": document, "job.schema.json": documents.job_schema()}
    if action == "release":
        files[released.name] = document
    stale = []
    for name, content in files.items():
        path, text = folder / name, json.dumps(content, indent=1) + "\n"
        if action != "check":
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            stale.append(f"{path} is stale; run `make schemas`")
    return stale


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["write", "check", "release"])
    sys.exit("\n  ".join(main(parser.parse_args().action)) or None)
