from podyard_shared.bus.nats_internals import server_id


async def test_the_server_id_is_a_servers_public_nkey(client):
    found = server_id(client)
    assert found.startswith("N") and len(found) == 56
