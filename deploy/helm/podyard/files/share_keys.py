"""Puts the keys of each pool's hosts into that pool's Secret.

Usage: share_keys.py ACCESS_FOLDER POOL=SECRET...
"""

import http.client
import json
import os
import ssl
import sys
from pathlib import Path

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def fill(secret: str, files: dict[str, str]) -> None:
    server = http.client.HTTPSConnection(
        os.environ["KUBERNETES_SERVICE_HOST"],
        int(os.environ["KUBERNETES_SERVICE_PORT"]),
        timeout=30,
        context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"),
    )
    headers = {
        "Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}",
        "Content-Type": "application/merge-patch+json",
    }
    path = f"/api/v1/namespaces/{(ACCOUNT / 'namespace').read_text()}/secrets/{secret}"
    server.request("PATCH", path, json.dumps({"stringData": files}), headers)
    if (answer := server.getresponse()).status != 200:
        sys.exit(f"cannot write the Secret {secret}: {answer.read().decode()}")


access, *pools = sys.argv[1:]
for pool, _, secret in (word.partition("=") for word in pools):
    fill(secret, {path.name: path.read_text() for path in Path(access).glob(f"hosts/{pool}-*/*")})
