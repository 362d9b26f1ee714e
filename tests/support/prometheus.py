"""A real Prometheus, from PATH or else from the distribution's package."""

import json
import os
import shutil
import subprocess
import tempfile
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from support.ports import free_port
from support.waiting import wait_until

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "podyard/prometheus"
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def program(name):
    """`prometheus` or `promtool`. Unpacking the package needs no root, and starts no service."""
    if found := shutil.which(name) or shutil.which(name, path=_CACHE / "usr/bin"):
        return found
    assert shutil.which("apt-get"), f"these tests need {name} on PATH"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        lists = Path(folder, "lists/partial")
        lists.mkdir(parents=True)
        apt = ["apt-get", "-qq", f"-oDir::State::lists={lists.parent}", f"-oDir::Cache={folder}"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "download", "prometheus"], cwd=folder, check=True)
        # Debian 12 has both programs in one package, and later releases in two.
        subprocess.run([*apt, "download", "promtool"], cwd=folder, capture_output=True)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, _CACHE], check=True)
    return str(_CACHE / "usr/bin" / name)


def fetch(url):
    with _open(url, timeout=30) as answer:
        return answer.read().decode()


class Prometheus:
    def __init__(self, config):
        self._config, self._address = config, f"127.0.0.1:{free_port()}"

    def __enter__(self):
        flags = {
            "config.file": self._config,
            "storage.tsdb.path": self._config.with_name("data"),
            "web.listen-address": self._address,
            "log.level": "error",
        }
        words = [f"--{name}={value}" for name, value in flags.items()]
        self._process = subprocess.Popen([program("prometheus"), *words])
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def ask(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"

        def answer():
            assert self._process.poll() is None, "Prometheus has exited"
            try:
                return json.loads(fetch(url))
            except urllib.error.HTTPError as error:
                assert error.code == 503, f"{parameters}: {error.read()}"
            except urllib.error.URLError:
                return None

        return wait_until(answer, what="Prometheus to start", interval=0.2)["data"]

    def now(self, query, label):
        found = self.ask("query", query=query)["result"]
        return {series["metric"].get(label): float(series["value"][1]) for series in found}
