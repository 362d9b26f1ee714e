"""`podyard access`, against running servers."""

import asyncio
import json
import shutil
import signal
import stat

import pytest

from podyard import Client
from podyard.access.folder import AccessFolder
from podyard.access.syncing import put_in_force
from podyard.cli import main
from podyard_proto import subjects
from podyard_shared import bus
from support import eventually, podyard
from support.nats import form_streams
from support.secured import Secured


def access(folder, *words):
    return main(["access", *words, "--dir", str(folder)])


async def test_people_come_and_go_on_three_servers_and_nobody_else_notices(tmp_path):
    with Secured(tmp_path, servers=3, user=["alice"]) as secured:
        admin = await bus.connect(secured.url("admin"), name="admin")
        alice = await bus.connect(secured.url("alice"), name="alice")
        asked = []

        async def answer(message):
            asked.append(message.data)
            await admin.publish(message.reply, b"yes")

        async def is_answered(client, user, data=b""):
            try:
                return await client.request(subjects.command(user, "jobs"), data, timeout=0.5)
            except bus.BUS_ERRORS:
                return None

        await admin.subscribe(subjects.all_commands(), cb=answer)
        await eventually(lambda: is_answered(alice, "alice"))

        done = podyard("access", "add", "user", "dave", "--dir", secured.access.path, "--json")
        assert json.loads(done.stdout)["behind"] == {}
        kept = shutil.copytree(secured.credentials("dave").parent, tmp_path / "dave") / "dave.nk"
        urls = [f"tls://{server.address()}?creds={kept}" for server in secured.servers]
        daves = [await bus.connect(url, name="dave") for url in urls]
        for dave in daves:
            await eventually(lambda dave=dave: is_answered(dave, "dave"))

        secured.access.revoke(["dave"])
        assert await put_in_force(secured.access) == {}
        await eventually(lambda: not any(dave.is_connected for dave in daves))
        for url in urls:
            with pytest.raises(bus.Unreachable, match="wrong or revoked"):
                await bus.connect(url, name="dave")

        await eventually(lambda: is_answered(alice, "alice"))
        await alice.request(subjects.command("alice", "jobs"), b"once", timeout=10)
        await alice.request(subjects.command("alice", "jobs"), b"", timeout=10)
        assert asked.count(b"once") == 1
        assert alice.stats["reconnects"] == admin.stats["reconnects"] == 0
        for client in (admin, alice, *daves):
            await bus.close(client)


async def test_a_server_that_has_an_old_copy_or_is_down_is_named(tmp_path):
    with Secured(tmp_path, user=["alice"]) as secured:
        admins = AccessFolder(shutil.copytree(secured.access.path, tmp_path / "admins"))
        accounts = admins.server(0) / "accounts.conf"
        admins.revoke(["alice"])
        (cause,) = (await put_in_force(admins)).values()
        assert f"copy {accounts}" in cause
        secured.stop("nats-0")
        (cause,) = (await put_in_force(secured.access)).values()
        assert "cannot connect" in cause


@pytest.mark.slow
def test_jobs_run_on_three_servers_while_each_in_turn_is_down(tmp_path):
    with Secured(tmp_path, servers=3, user=["alice"], host=["h0"]) as secured:
        secured.config.write_text(secured.config.read_text() + "replicas = 3\n")
        asyncio.run(form_streams(secured.url("admin"), secured.restart_servers))
        secured.start(*subjects.SERVICES, "h0")
        (code := tmp_path / "code").mkdir()
        with Client(secured.url("alice"), timeout=90) as alice:
            for number in range(3):
                secured.stop(f"nats-{number}", signal.SIGKILL)
                (code / "note").write_text(f"without {number}")
                job = alice.submit({"command": ["cat", "note"], "workdir": code})
                assert alice.wait(job, 90).state == "completed"
                secured.bring_back_server(number)


def test_init_again_keeps_every_key_and_no_file_is_open_to_others(tmp_path, capsys):
    folder = tmp_path / "access"
    assert access(folder, "init", "--users", "alice", "bob") == 0
    before = {path: path.read_bytes() for path in [*folder.rglob("*.nk"), *folder.rglob("ca.pem")]}
    assert access(folder, "init", "--users", "alice", "--hosts", "h0") == 0
    assert {path: path.read_bytes() for path in before} == before
    files = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    config = "".join(path.read_text() for path in folder.rglob("*.conf"))
    assert 'listen: "127.0.0.1:4222"' in config
    assert not [path for path in folder.rglob("*.nk") if path.read_text().strip() in config]

    capsys.readouterr()
    assert access(folder, "list", "--json") == 0
    roles = {one["name"]: one["role"] for one in json.loads(capsys.readouterr().out)}
    assert roles.items() >= {"bob": "user", "h0": "host", "layout": "service"}.items()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["add", "user", "Alice", "--no-reload"], "is taken"),
        (["add", "user", "new", "new", "--no-reload"], "is taken"),
        (["add", "host", "scheduler", "--no-reload"], "kept for the role service"),
        (["add", "user", "a.>", "--no-reload"], "is not allowed"),
        (["add", "user", "../x", "--no-reload"], "is not allowed"),
        (["revoke", "alcie", "--no-reload"], "did you mean 'alice'"),
        (["revoke", "system", "--no-reload"], "cannot be revoked"),
        (["init", "--servers", "a", "b"], "one, three or five"),
        (["init", "--servers", 'a"b'], "not a server's address"),
        (["init", "--servers", "0.0.0.0"], "--listen"),
        (["init", "--listen", "a b"], "not a server's address"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(tmp_path, capsys, words, message):
    assert access(tmp_path, "init", "--users", "alice") == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert access(tmp_path, *words) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_renewal_is_in_force_only_once_the_server_shows_the_new_certificate(tmp_path, capsys):
    with Secured(tmp_path) as cluster:
        # The admin's folder is on another machine than the server's.
        admins = shutil.copytree(cluster.access.path, tmp_path / "admins")
        assert access(admins, "init") == 0
        assert "a running server keeps its old one" in capsys.readouterr().err
        assert access(admins, "reload") == 1
        assert "it has an old certificate" in capsys.readouterr().err
        for name in ("cert.pem", "key.pem"):
            shutil.copy(admins / "servers/nats-0" / name, cluster.access.server(0))
        assert access(admins, "reload") == 0
