"""How a host reads a bundle, on `subjects.bundle(host)`. Hosts may not touch JetStream."""

from podyard_proto.base import Digest, Message, Name
from podyard_proto.storage_verbs import Cursor


class ReadBundle(Message, frozen=True):
    """Answered by a `BundleChunk`, if a job of this host has that bundle."""

    user: Name
    digest: Digest
    cursor: Cursor = 0


class BundleChunk(Message, frozen=True):
    data: bytes
    cursor: Cursor
    #: Of the whole bundle.
    size: int
