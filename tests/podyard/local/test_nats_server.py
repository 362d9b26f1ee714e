import nats
import pytest

from podyard.errors import PodyardError
from podyard.local import nats_server as finding
from podyard_proto.parsing import InvalidInput


def server_of(version, folder):
    folder.mkdir(parents=True)
    program = folder / "nats-server"
    program.write_text(f"#!/bin/sh\necho 'nats-server: v{version}'\n")
    program.chmod(0o755)
    return program


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """One with no server and no package manager, whatever this one has in /usr/sbin."""
    monkeypatch.delenv("PODYARD_NATS_SERVER", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(finding, "SYSTEM_FOLDER", str(tmp_path / "sbin"))


def test_the_setting_comes_before_path_and_path_before_the_cache(tmp_path, bare_machine):
    cached = server_of("2.10.1", tmp_path / "cache/podyard")
    assert finding.find_nats_server() == cached
    on_path = server_of("2.11.0", tmp_path / "bin")
    assert finding.find_nats_server() == on_path
    chosen = server_of("3.0.0", tmp_path / "chosen")
    assert finding.find_nats_server(str(chosen)) == chosen


def test_an_old_server_is_passed_over_on_path_and_refused_as_a_setting(tmp_path, bare_machine):
    old = server_of("2.9.10", tmp_path / "bin")
    with pytest.raises(PodyardError, match=r"Install it.*\n  \w+ .*nats-server"):
        finding.find_nats_server()
    with pytest.raises(InvalidInput, match=r"is version 2\.9; Podyard needs 2\.10"):
        finding.find_nats_server(str(old))


async def test_the_real_server_keeps_what_it_acknowledged(nats_server):
    client = await nats.connect(nats_server.url)
    await client.jetstream().add_stream(name="kept", subjects=["kept"])
    await client.jetstream().publish("kept", b"this")
    await client.close()
    nats_server.stop()
    nats_server.start()
    client = await nats.connect(nats_server.url)
    assert (await client.jetstream().get_msg("kept", 1)).data == b"this"
    await client.close()
