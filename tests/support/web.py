"""The real `podyard web`, and Debian's Chromium to look at it."""

import contextlib
import json
import os
import subprocess

from support.cluster import PODYARD

#: Without these, Chromium calls its maker's servers at every start.
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Served:
    def __init__(self, url):
        self.origin, _, self.token = url.partition("/?token=")

    def url(self, path="/"):
        return f"{self.origin}{path}{'&' if '?' in path else '?'}token={self.token}"


@contextlib.contextmanager
def serving(cluster_url, **env):
    command = (*PODYARD, "web", "--no-browser", "--json", "--url", cluster_url)
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | env) as process:
        try:
            yield Served(json.loads(process.stdout.readline())["url"])
        finally:
            process.terminate()
