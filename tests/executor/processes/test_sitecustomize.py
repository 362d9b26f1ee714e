"""The patches to a command's own JAX, on stand-ins with the private names of other releases."""

import os
import subprocess
import sys

import pytest

from podyard_executor.processes.process_tree import job_environment
from support import write_files

GLOO = """types.SimpleNamespace(
    make_gloo_tcp_collectives=lambda hostname: print(hostname), get_distributed_runtime_client=print
)"""


def run(folder, name):
    module = f"import types\n{name} = {GLOO}"
    files = {"jax/__init__.py": "", "jax/_src/__init__.py": "", "jax/_src/distributed.py": module}
    added = {"PYTHONPATH": str(write_files(folder, files)), "PODYARD_ADDRESS": "192.0.2.7"}
    code = f"import jax._src.distributed as d; d.{name}.make_gloo_tcp_collectives()"
    environment = job_environment(os.environ, added)
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    return done.stdout.decode(), done.stderr.decode()


@pytest.mark.parametrize("name", ["_jax", "xla_extension"])
def test_gloo_listens_on_the_hosts_address_in_old_and_new_releases(tmp_path, name):
    assert run(tmp_path, name) == ("192.0.2.7\n", "")


def test_an_unknown_release_is_told_what_it_lacks(tmp_path):
    assert "need each host's name to resolve" in run(tmp_path, "renamed")[1]
