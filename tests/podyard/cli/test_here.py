"""`podyard run --here`, as the real command. tests/system compares its bits with a cluster's."""

import json
import os
import subprocess
import sys

import pytest

import podyard
from support import cluster, write_files
from support.paths import ROOT

PROGRAM = """
import os
import jax.numpy as jnp, numpy as np, optax, podyard

def program(fail=False):
    def loss(weights, batch, key):
        if fail:
            raise ZeroDivisionError("my own mistake")
        answer = 6 * 7
        breakpoint()
        return jnp.mean((batch["x"] @ weights - 1) ** 2)

    print("pid", os.getpid(), os.environ["COLOUR"], podyard.job().name)
    data = {"x": np.eye(4, dtype="float32")}
    init = lambda key: jnp.zeros(4)
    sizes = {"batch_size": 4, "partitions": 1}
    return podyard.Train(init=init, loss=loss, optimizer=optax.sgd(0.1), data=data, **sizes)
"""
JOB = 'name = "tiny"\nprogram = "tiny:program"\nsteps = 5\n[env]\nCOLOUR = "red"\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return write_files(tmp_path / "job", {"tiny.py": PROGRAM, "job.toml": JOB})


@pytest.mark.slow
def test_a_debugger_that_starts_it_stays_attached(folder):
    words = [sys.executable, "-m", "pdb", "-m", "podyard", "run", "job.toml", "--here"]
    orders = "break tiny.py:17\ncontinue\np sorted(sizes)\nquit\nquit\n"
    done = subprocess.run(words, cwd=folder, input=orders, capture_output=True, text=True)
    assert "['batch_size', 'partitions']" in done.stdout, done.stdout + done.stderr


def test_a_breakpoint_is_met_in_the_commands_own_process(folder):
    words = [*cluster.PODYARD, "run", folder / "job.toml", "--here"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, text=True, **pipes) as process:
        out, err = process.communicate("p answer + 1\n" + "continue\n" * 20, timeout=120)
    assert process.returncode == 0, err
    assert f"pid {process.pid} red tiny" in out
    assert "(Pdb) 43" in out
    assert "tiny completed at step 5: " in out
    assert podyard.load(out.split("checkpoint: ")[1].strip())["params"].min() > 0


@pytest.mark.slow
def test_an_error_shows_its_traceback(folder):
    done = cluster.podyard("run", folder / "job.toml", "--here", "--json", "--set=params.fail=true")
    assert done.returncode == 1
    assert json.loads(done.stdout)["reason"] == "ZeroDivisionError: my own mistake"
    assert 'tiny.py", line 8, in loss' in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("program", ["fsdp:program", "staged:program", "workloads:scores"])
def test_every_form_runs(folder, program):
    steps = "" if "scores" in program else "steps = 3\n"
    job = f'program = "{program}"\nworkdir = "{ROOT}/tests/programs"\n{steps}'
    (folder / "job.toml").write_text(job)
    done = cluster.podyard("run", folder / "job.toml", "--here", "--json", "--workers", 2)
    assert done.returncode == 0, done.stderr
    assert podyard.load(json.loads(done.stdout)["checkpoint"])


def test_a_command_is_the_only_worker(folder):
    script = 'echo "$PODYARD_RANK/$PODYARD_WORLD_SIZE $PWD"; exit 3'
    done = cluster.podyard("run", "--here", "--", "sh", "-c", script, cwd=folder)
    assert (done.returncode, done.stdout) == (3, f"0/1 {os.path.realpath(folder)}\n")
