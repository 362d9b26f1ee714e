"""Scripts that keep their own loop, through kills, resizes, pauses and lost hosts."""

import importlib
import os
import re
import signal
import venv
from pathlib import Path

import psutil
import pytest

from podyard.job_file import load_job
from podyard.local import processes
from support import wait_until
from support.paths import PROGRAMS, ROOT

ELASTIC = {"elastic": {"min_workers": 1, "max_workers": 3, "initial_workers": 2}}


def submit(toys, *words, **spec):
    command = ["python", "own_loop.py", str(toys.folder), *map(str, words)]
    return toys.client.submit({"command": command, "workdir": str(PROGRAMS)} | spec, ship=False)


def began_after(cluster, job, generation):
    """The step that each worker of a generation restored."""
    cluster.logged(job, pattern := rf"began {generation} after (\d+)")
    (step,) = set(re.findall(pattern, cluster.output(job)))
    return int(step)


def last_step_of(toys, job, generation):
    return next(e["step"] for e in toys.events(job, "GenerationEnded") if e["number"] == generation)


def stored_steps(status):
    return sorted(int(p.name) for p in Path(status.checkpoint).parent.glob("*") if p.name.isdigit())


def assert_every_batch_counted_once(toys, job, monkeypatch):
    """Each step's checksum is that of an undisturbed run, and plain Orbax reads the last."""
    import numpy as np
    import orbax.checkpoint as ocp

    monkeypatch.syspath_prepend(PROGRAMS)
    script, status = importlib.import_module("own_loop"), toys.client.status(job)
    history, checksum = toys.client.history(job), 0
    assert [row["step"] for row in history] == list(range(1, status.step + 1))
    for step, row in enumerate(history):
        batch = [script.SAMPLES[step * script.BATCH + i] for i in range(script.BATCH)]
        checksum = (checksum * 31 + sum(batch)) % 65521
        assert row["metrics"] == {"checksum": checksum, "count": step + 1}
    with ocp.CheckpointManager(Path(status.checkpoint).parent) as plain:
        assert plain.latest_step() == status.step
        like = {"checksum": np.zeros((), np.int32)}
        as_numpy = {"checksum": ocp.RestoreArgs(restore_type=np.ndarray)}
        state = ocp.args.PyTreeRestore(like, as_numpy, partial_restore=True)
        found = plain.restore(
            None, args=ocp.args.Composite(state=state, notes=ocp.args.JsonRestore())
        )
    assert (found.state["checksum"], found.notes) == (checksum, {"step": status.step})


@pytest.mark.slow
def test_a_script_goes_on_from_memory_after_a_kill_a_resize_and_a_pause(cluster, toys, monkeypatch):
    job = submit(toys, "every=100000", grace="10m", **ELASTIC)
    toys.stepping(job, 2)
    wait_until(lambda: toys.events(job, "CheckpointCommitted"))  # Orbax always saves a first step.
    status = toys.stepping(job, 2, steps=100)
    os.kill(status.workers[1].pid, signal.SIGKILL)
    status = toys.stepping(job, 2, after=1)
    assert began_after(cluster, job, 2) > 1
    for worker in status.workers:
        assert "script.template" in " ".join(psutil.Process(worker.pid).cmdline())

    cluster.client.scale(job, 3)
    toys.stepping(job, 3, after=2)
    assert began_after(cluster, job, 3) == last_step_of(toys, job, 2)

    status = toys.rest(job)
    assert stored_steps(status) == [1, status.step]
    assert not status.warnings
    assert status.goodput.productive_s > 0 < status.goodput.saving_s
    assert_every_batch_counted_once(toys, job, monkeypatch)


@pytest.mark.slow
def test_a_script_survives_a_hang_and_lost_hosts_and_resumes_at_another_size(
    cluster, toys, monkeypatch
):
    elastic = {"min_workers": 2, "max_workers": 3, "initial_workers": 3}
    words = "iterator=whole", "every=100000", "also=150,300"
    job = submit(toys, *words, elastic=elastic, progress_timeout="5s")
    toys.stepping(job, 3, steps=20)
    toys.switch("hang", "host-1")
    toys.stepping(job, 3, after=1, steps=100)
    assert "hung" in toys.events(job, "GenerationEnded")[0]["reason"]
    cluster.logged(job, r'own_loop.py", line \d+ in main')

    cluster.kill_host("host-0")
    toys.stepping(job, 2, after=2)
    if (step := began_after(cluster, job, 3)) not in (150, 300):
        cluster.logged(job, rf"restored step {step} from .*snapshot")

    # One host is too few to run, but has every part, and writes them with no script running.
    wait_until(lambda: min(cluster.snapshots("host-2"), default=0) > 300)
    cluster.kill_host("host-1")
    status = cluster.until(
        job, lambda s: s.state == "pending" and int(Path(s.checkpoint).name) > 300
    )
    written = int(Path(status.checkpoint).name)
    toys.rest(job)
    cluster.up()
    cluster.client.resume(job)
    generation = toys.stepping(job, 3, after=status.generation, steps=20).generation
    assert began_after(cluster, job, generation) == written

    assert {150, 300} <= set(stored_steps(toys.rest(job)))
    assert_every_batch_counted_once(toys, job, monkeypatch)


@pytest.mark.slow
def test_an_iterator_of_one_workers_slice_is_refused_at_another_size(cluster, toys):
    job = submit(toys, "iterator=sliced", **ELASTIC)
    cluster.until(job, lambda status: any("a resize will fail" in w for w in status.warnings))
    cluster.client.scale(job, 1)
    status = cluster.until(job, lambda status: status.state == "failed")
    assert "samples would be repeated or skipped" in status.reason
    assert stored_steps(status)[-1] == status.step


@pytest.mark.slow
def test_a_replaced_worker_commits_no_step(cluster, toys, monkeypatch):
    job = submit(toys, "every=5")
    stale = toys.stepping(job, 1, steps=20).workers[0]
    frozen = cluster.family(stale.host)
    processes.send(frozen, signal.SIGSTOP)
    toys.stepping(job, 1, after=1, steps=20)
    status = toys.rest(job)
    before = stored_steps(status)
    # Its executor stays frozen, so that only the fence can stop it.
    processes.send(frozen[1:], signal.SIGCONT)
    wait_until(lambda: not psutil.pid_exists(stale.pid), what="the stale worker to give up")
    assert stored_steps(status) == before
    assert_every_batch_counted_once(toys, job, monkeypatch)


@pytest.mark.slow
def test_the_example_learns_and_keeps_what_its_options_say(cluster):
    spec = load_job(ROOT / "examples/own-loop/job.toml", overrides=["requirements=[]"])
    status = cluster.completed(cluster.client.submit(spec))
    assert (status.step, status.steps, status.warnings) == (600, 600, ())
    assert status.metrics["loss"] < 0.05
    assert stored_steps(status) == [400, 600]


REPORTS = """
import podyard
for step in range(10, 40, 10):
    podyard.report(step, loss=1 / step)
podyard.report(30, **{"val/loss": float("nan")})
"""


def test_report_needs_neither_jax_nor_the_manager_nor_a_plain_python_command(cluster):
    command = ["sh", "-c", 'python -c \'import subprocess; subprocess.run(["python", "main.py"])\'']
    job = cluster.submit({"command": command, "tensorboard": True}, {"main.py": REPORTS})
    status = cluster.completed(job)
    assert (status.step, status.metrics) == (30, {"loss": 1 / 30, "val/loss": None})
    assert [row["step"] for row in cluster.client.history(job)] == [10, 20, 30]
    assert list(cluster.folder.checkpoints.glob(f"{job}/tensorboard/events.*"))


@pytest.mark.slow
def test_workers_that_never_join_each_other_are_warned_of(cluster):
    command = ["python", "-c", "import jax; jax.devices()"]
    status = cluster.completed(cluster.submit({"command": command, "resources": {"workers": 2}}))
    assert ["each ran as JAX process 0 of 1" in warning for warning in status.warnings] == [True]


IMPORTS = """
import datasets, numpy, optax, pandas, pyarrow, podyard, time

def program():
    data, init = numpy.ones((4, 1), "f"), lambda key: numpy.zeros(1, "f")
    loss = lambda w, x, key: (x @ w).mean()
    return podyard.Train(
        init=init, loss=loss, optimizer=optax.sgd(0.1), data=data, batch_size=4, partitions=1
    )

if __name__ == "__main__":
    podyard.report(1)
    time.sleep(600)
"""


@pytest.mark.slow
def test_arrow_pandas_and_datasets_leave_programs_and_scripts_forked(cluster, toys):
    program = cluster.submit({"program": "main:program", "steps": 1}, {"main.py": IMPORTS})
    script = cluster.submit({"command": ["python", "main.py"]}, {"main.py": IMPORTS})
    os.kill(cluster.until(script, lambda s: s.step and s.workers).workers[0].pid, signal.SIGKILL)
    status = toys.stepping(script, 1, after=1, steps=0)
    assert "script.template" in " ".join(psutil.Process(status.workers[0].pid).cmdline())
    assert status.warnings == cluster.completed(program).warnings == ()


@pytest.mark.slow
def test_report_works_in_an_environment_that_has_no_podyard(cluster, tmp_path):
    venv.create(tmp_path / "bare")
    command = [str(tmp_path / "bare/bin/python"), "main.py"]
    assert cluster.completed(cluster.submit({"command": command}, {"main.py": REPORTS})).step == 30
