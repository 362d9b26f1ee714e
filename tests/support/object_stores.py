"""A real S3 server and an emulator of Google Cloud Storage, both on loopback."""

import contextlib
import json
import secrets
import socket
import subprocess
import sys
import urllib.request

import pytest

from podyard_shared import storage
from support.ports import free_port
from support.tools import tool
from support.waiting import wait_until

KEYS = {"AWS_ACCESS_KEY_ID": "podyard-test", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
BUCKET = "runs"


@pytest.fixture(scope="session", autouse=True)
def _no_cloud_metadata():
    """No client of a store, in any process, asks a cloud's metadata server for credentials."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_GCE_CHECK", "true")
        patch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "not-a-token")  # TensorStore's
        yield


@contextlib.contextmanager
def _running(command, folder, is_ready):
    def answers():
        assert process.poll() is None, (folder / "log").read_text()[-2000:]
        with contextlib.suppress(Exception):
            is_ready()
            return True

    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        wait_until(answers, timeout=90)
        yield
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def s3_server(folder):
    """Runs SeaweedFS, and yields the environment variables that reach its bucket."""
    import boto3

    credentials = dict(zip(("accessKey", "secretKey"), KEYS.values(), strict=True))
    identity = {"name": "test", "credentials": [credentials], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = {name: free_port() for name in names}
    command = [tool("weed"), "server", "-s3", "-dir=.", "-s3.config=s3.json"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.raftHashicorp"]
    command += ["-volume.max=64", "-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    environment = KEYS | {"AWS_ENDPOINT_URL": endpoint, "AWS_REGION": "us-east-1"}
    client = boto3.Session(*KEYS.values()).client("s3", endpoint_url=endpoint)

    def is_ready():
        socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
        with contextlib.suppress(client.exceptions.ClientError):
            client.create_bucket(Bucket=BUCKET)
        storage.locate(f"s3://{BUCKET}/ready", environment).write(bytes(2**16))

    with _running(command, folder, is_ready):
        yield environment


@contextlib.contextmanager
def gcs_emulator(folder):
    """Runs the emulator, and yields the environment variables that reach its bucket."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory"]
    command += ["--host=127.0.0.1", f"--port={port}", f"--default-bucket={BUCKET}"]
    with _running(command, folder, lambda: urllib.request.urlopen(url).close()):
        yield {"STORAGE_EMULATOR_HOST": url, "TENSORSTORE_GCS_HTTP_URL": url}


@pytest.fixture(scope="session")
def s3(tmp_path_factory, _no_cloud_metadata):
    with s3_server(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture(scope="session")
def gcs(tmp_path_factory, _no_cloud_metadata):
    with gcs_emulator(tmp_path_factory.mktemp("gcs")) as environment:
        yield environment


@pytest.fixture(
    params=["folder", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("s3", "gs"))]
)
def any_storage(request, tmp_path):
    """The path of a new folder in each kind of storage, and the variables that reach it."""
    if request.param == "folder":
        return str(tmp_path / "stored"), {}
    environment = request.getfixturevalue({"s3": "s3", "gs": "gcs"}[request.param])
    return f"{request.param}://{BUCKET}/{secrets.token_hex(4)}", environment
