"""Machines made of namespaces, each with its own network, host name, /etc/hosts and /srv.

They are joined by a bridge in one more namespace, so nothing changes on the real machine, and
nothing is left once the processes end.
"""

import os
import shutil
import subprocess
import sys

import psutil
import pytest

from podyard.local import processes
from support.secured import Processes

_SETUP = 'hostname "$1" && mount --bind "$2" /etc/hosts && mount -t tmpfs none /srv'


class Machines(Processes):
    """`addresses` has every machine's name. No machine has another's 127.0.0.1 or /srv."""

    def __init__(self, folder, names):
        if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
            pytest.skip("namespaces need root, iproute2 and util-linux")
        super().__init__(folder)
        self.addresses = {name: f"192.0.2.{number}" for number, name in enumerate(names, 1)}
        self._holders = {}
        listed = {"localhost": "127.0.0.1"} | self.addresses
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in listed.items()))

    def __enter__(self):
        try:
            self._make("hub")
            self.shell("hub", "ip link add hub up type bridge")
            for number, (name, address) in enumerate(self.addresses.items()):
                pid = self._make(name)
                link = (
                    f"ip link add port{number} up master hub type veth peer name eth0 netns {pid}"
                )
                self.shell("hub", link)
                up = f"ip address add {address}/24 dev eth0; ip link set eth0 up; ip link set lo up"
                self.shell(name, f"{up}; mkdir /srv/home /srv/tmp")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        super().__exit__()
        for holder in self._holders.values():
            holder.communicate()

    def start(self, machine, name, command, env=None, cwd="/"):
        self.spawn(name, self._inside(machine, command, env, cwd))

    def run(self, machine, command, env=None, cwd="/", check=True):
        words = self._inside(machine, command, env, cwd)
        done = subprocess.run(words, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def shell(self, machine, script):
        return self.run(machine, ["sh", "-ec", script]).stdout

    def path(self, machine, path):
        """Where we find a machine's file."""
        return f"/proc/{self._holders[machine].pid}/root{path}"

    def power_off(self, name):
        root = psutil.Process(self.running[name].pid)
        processes.send([root, *root.children(recursive=True)], 9)
        self.stop(name)

    def _make(self, name):
        script = f"{_SETUP} && echo ready && exec cat"  # `cat` ends with us, however we end.
        holder = self._holders[name] = subprocess.Popen(
            ["unshare", "-m", "-n", "-u", "sh", "-c", script, "sh", name, self.folder / "hosts"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert holder.stdout.readline() == b"ready\n"
        return holder.pid

    def _inside(self, machine, command, env, cwd):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        variables = {"PATH": path, "HOME": "/srv/home", "TMPDIR": "/srv/tmp"} | (env or {})
        enter = [
            "nsenter",
            "-m",
            "-n",
            "-u",
            "-t",
            self._holders[machine].pid,
            "env",
            "-i",
            "-C",
            cwd,
        ]
        return [*map(str, [*enter, *(f"{k}={v}" for k, v in variables.items()), *command])]
