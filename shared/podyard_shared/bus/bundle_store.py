"""Where bundles lie in JetStream's object store.

An object is one message that describes it, and a run of chunks. Podyard reads and purges those
messages itself, so this is the one module that knows their subjects.
"""

from podyard_proto import subjects

PREFIX = f"$O.{subjects.BUNDLE_BUCKET}"
#: Followed by an object's encoded name, the subject of its description.
META = f"{PREFIX}.M"
#: Followed by an object's `nuid`, the subject of its chunks.
CHUNKS = f"{PREFIX}.C"


def object_name(user: str, digest: str) -> str:
    """Bundles are kept by user, so that knowing a digest gives nobody another's code."""
    return f"{subjects.token(user, 'user name')}/{digest}"
