"""Gatekeepers beside real servers. The admin's folder is a copy, as on another machine."""

import asyncio
import json
import re
import shutil
import time

import msgspec
import pytest

from podyard.access import certificates, syncing
from podyard.access.folder import AccessFolder
from podyard.errors import PodyardError
from podyard.machines import host
from podyard_proto import access, subjects
from podyard_proto.parsing import InvalidInput
from podyard_shared import bus
from podyard_shared.bus import join_tokens
from podyard_shared.bus.join_tokens import Token
from support import eventually, podyard, wait_until
from support.secured import Secured, http_get


def laptop(secured, name="laptop"):
    ignored = shutil.ignore_patterns("data", "list.json")
    return AccessFolder(shutil.copytree(secured.access.path, secured.folder / name, ignore=ignored))


async def is_denied(url, subject):
    denied = []
    client = await bus.connect(url, name="test", on_denied=denied.append)
    await client.publish(subject, b"{}")
    await bus.flush(client)
    await asyncio.sleep(0)
    await bus.close(client)
    return bool(denied)


async def test_hosts_join_with_a_token_that_is_good_for_nothing_else(tmp_path):
    with Secured(tmp_path) as secured:
        admins, others = laptop(secured), laptop(secured, "others")
        with pytest.raises(join_tokens.NoGatekeeper, match="podyard access serve"):
            await syncing.make_token(admins, "north", 1, 60)
        secured.start_gatekeepers()
        text = (await syncing.make_token(admins, "north", 24, 60)).text
        token = Token.parse(f' "{text[:80]}\r\n{text[80:]}"\n')
        with pytest.raises(InvalidInput, match="damaged or cut short"):
            Token.parse(text[:-9])
        for subject in (subjects.heartbeat("north-0"), access.TOKEN_SUBJECT, access.LIST_SUBJECT):
            assert await is_denied(token.login(), subject)
        with pytest.raises(InvalidInput, match="for the pod north, not for south"):
            await host.enrol(tmp_path / "south", token, None, "south")

        async def enrol(number):
            await asyncio.sleep(number / 50)  # Some log in while the server reloads for others.
            return await host.enrol(tmp_path / f"key-{number}", token, None, None)

        results = await asyncio.gather(*map(enrol, range(25)), return_exceptions=True)
        joined = {one.name: one for one in results if isinstance(one, host.Identity)}
        assert set(joined) == {f"north-{n}" for n in range(24)}, results
        assert ["used up" in str(one) for one in results].count(True) == 1
        assert not await is_denied(joined["north-0"].url, subjects.heartbeat("north-0"))
        assert await is_denied(joined["north-0"].url, subjects.heartbeat("north-1"))

        brief = await syncing.make_token(admins, "west", 1, 0.01)
        with pytest.raises(InvalidInput, match="has expired"):
            await host.enrol(tmp_path / "west", brief, None, None)

        # Two admins make a key for one name, and the second is told.
        admins.add("user", ["bob"])
        assert await syncing.put_in_force(admins) == {}
        others.add("user", ["bob"])
        with pytest.raises(PodyardError, match="already had the name bob"):
            await syncing.put_in_force(others)

        # The servers know every key by themselves.
        secured.stop("gatekeeper-0")
        secured.restart_servers()
        client = await bus.connect(joined["north-1"].url, name="north-1")
        secured.start_gatekeepers()
        await bus.close(await bus.connect(admins.url("user", "bob"), name="bob"))
        assert podyard("access", "revoke", "--pod", "north", "--dir", others.path).returncode == 0
        await eventually(lambda: not client.is_connected)
        with pytest.raises(InvalidInput, match="was revoked"):
            await host.enrol(tmp_path / "late", token, None, None)
        await bus.close(client)


async def test_a_token_of_another_cluster_is_refused(tmp_path):
    (tmp_path / "other").mkdir()
    with Secured(tmp_path) as secured, Secured(tmp_path / "other") as other:
        other.start_gatekeepers()
        token = await syncing.make_token(other.access, "north", 1, 60)
        foreign = msgspec.structs.replace(token, url=secured.access.read().url)
        with pytest.raises(InvalidInput, match="not for the cluster at"):
            await host.enrol(tmp_path / "key", foreign, None, None)


@pytest.mark.slow
async def test_a_change_reaches_three_servers_and_one_that_was_down(tmp_path):
    with Secured(tmp_path, servers=3, user=["alice"]) as secured:
        admins = laptop(secured)
        secured.start_gatekeepers()
        done = podyard("access", "add", "user", "dave", "--dir", admins.path, "--json")
        assert json.loads(done.stdout)["behind"] == {}
        kept = shutil.copytree(admins.credentials("user", "dave").parent, tmp_path / "dave")
        urls = [f"tls://{server.address()}?creds={kept}/dave.nk" for server in secured.servers]
        daves = [await bus.connect(url, name="dave") for url in urls]

        secured.stop("gatekeeper-2")
        admins.revoke(["dave"])
        assert list(await syncing.put_in_force(admins)) == [secured.servers[2].address()]
        # A client that is dropped tries the other servers, and only the third still lets it in.
        late = secured.servers[2].port
        await eventually(
            lambda: all(d.is_connected and d.connected_url.port == late for d in daves)
        )
        secured.start_gatekeepers(2)
        await eventually(lambda: not any(dave.is_connected for dave in daves))
        for url in urls:
            with pytest.raises(bus.Unreachable, match="wrong or revoked"):
                await bus.connect(url, name="dave")
        for dave in daves:
            await bus.close(dave)


async def test_the_list_outlives_the_loss_of_the_servers_data(tmp_path):
    with Secured(tmp_path) as secured:
        admins = laptop(secured)
        secured.start_gatekeepers()
        await host.enrol(tmp_path / "key", await syncing.make_token(admins, "n", 1, 60), None, None)
        secured.stop("gatekeeper-0")
        secured.stop("nats-0")
        shutil.rmtree(secured.access.server(0) / "data")
        secured.start_server(0)
        secured.start_gatekeepers()
        await syncing.sync(admins)
        assert admins.read().principals["n-0"].role == "host"


def test_it_reports_the_servers_disk_and_certificates(tmp_path):
    with Secured(tmp_path) as secured:
        secured.start_gatekeepers()
        url = f"http://{secured.http['gatekeeper-0']}/metrics"
        text = wait_until(lambda: '"authority"' in (text := http_get(url)) and text)
    values = {name: float(value) for name, value in re.findall(r'="(\w+)"} (\S+)', text)}
    assert 0 <= values["used"] < values["free"] <= shutil.disk_usage(tmp_path).total
    assert round((values["server"] - time.time()) / 86400) == certificates.SERVER_DAYS - 1
    assert values["authority"] > values["server"]
