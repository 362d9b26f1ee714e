import pytest

from podyard_proto import subjects
from podyard_proto.parsing import InvalidInput
from podyard_shared.bus import bundle_store, streams


async def test_the_subjects_are_those_that_the_object_store_writes(client):
    store = await client.jetstream().object_store(subjects.BUNDLE_BUCKET)
    info = await store.put(bundle_store.object_name("ann", "0" * 64), b"content")
    stream = subjects.BUNDLE_STREAM
    chunk = await streams.last_stored(client, stream, f"{bundle_store.CHUNKS}.{info.nuid}")
    description = await streams.next_stored(client, stream, 0, f"{bundle_store.META}.>")
    assert chunk.data == b"content"
    assert b"ann/000" in description.data


def test_a_user_cannot_name_an_object_of_another():
    with pytest.raises(InvalidInput, match="user name"):
        bundle_store.object_name("bob/../ann", "0" * 64)
