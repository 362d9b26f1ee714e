"""The JetStream streams that a cluster keeps."""

from nats.js import JetStreamContext
from nats.js.api import DiscardPolicy, StorageType, StreamConfig
from nats.js.errors import NotFoundError

from podyard_proto import limits, subjects
from podyard_proto.subjects import ANY

_OUTPUT_BYTES = 2048 * limits.MIB
_OUTPUT_AGE_S = 30 * 24 * 3600


async def ensure_streams(js: JetStreamContext) -> None:
    """Create what is missing. Services that race to do so ask for the same thing, which is fine."""
    logs = [
        StreamConfig(
            name=subjects.log_stream(service),
            subjects=[subjects.log(service)],
            storage=StorageType.FILE,
            # A full log must refuse an append, not drop its own beginning.
            discard=DiscardPolicy.NEW,
            deny_delete=True,
        )
        for service in subjects.SERVICES
    ]
    output = StreamConfig(
        name=subjects.OUTPUT_STREAM,
        subjects=[subjects.output(ANY, ANY, ANY, ANY)],
        storage=StorageType.FILE,
        max_bytes=_OUTPUT_BYTES,
        max_age=_OUTPUT_AGE_S,
    )
    for config in (*logs, output):
        try:
            await js.stream_info(str(config.name))
        except NotFoundError:
            await js.add_stream(config)
    try:
        await js.object_store(subjects.BUNDLE_BUCKET)
    except NotFoundError:
        await js.create_object_store(subjects.BUNDLE_BUCKET, storage=StorageType.FILE)
