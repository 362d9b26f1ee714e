"""Command jobs when Podyard has to move or stop them."""

import os
import signal

from support import is_gone, wait_until

POLITE = """
trap 'echo saved in $PODYARD_GENERATION; exit 3' TERM
echo started $PODYARD_GENERATION $PODYARD_CHECKPOINT_DIR
sleep 600 & wait
"""

STUBBORN = """
trap '' TERM
setsid sleep 600 &
echo child $!
sleep 600
"""


def lines(cluster, job, word, count=1):
    def found():
        seen = [
            line.split()[1:] for line in cluster.output(job).splitlines() if line.startswith(word)
        ]
        return seen if len(seen) >= count else None

    return wait_until(found, what=f"{count} lines with {word!r}")


def test_a_drained_command_gets_sigterm_and_runs_again_whatever_its_code(cluster, toys):
    job = cluster.submit({"command": ["sh", "-c", POLITE]})
    lines(cluster, job, "started")
    cluster.client.drain(first := toys.stepping(job, 1, steps=0).workers[0].host)
    (one, folder), (two, same_folder) = lines(cluster, job, "started", 2)
    assert (one, two, folder) == ("1", "2", same_folder)
    assert lines(cluster, job, "saved") == [["in", "1"]]
    worker = toys.stepping(job, 1, after=1, steps=0).workers[0]
    assert worker.host != first

    os.kill(worker.pid, signal.SIGKILL)
    lines(cluster, job, "started", 3)


def test_the_next_job_starts_only_once_an_evicted_jobs_children_are_gone(cluster):
    everywhere = {"resources": {"workers": 3}}
    evicted = cluster.submit({"command": ["sh", "-c", STUBBORN], "grace": "1s"} | everywhere)
    children = [pid for (pid,) in lines(cluster, evicted, "child", 3)]
    check = " && ".join(f"[ ! -d /proc/{pid} ]" for pid in children)
    follower = cluster.submit({"command": ["sh", "-c", check]} | everywhere)
    cluster.client.pause(evicted)
    cluster.completed(follower)
    assert all(is_gone(int(pid)) for pid in children)


def test_a_host_that_fails_job_after_job_is_quarantined(cluster, toys):
    script = "[ $PODYARD_HOST = host-1 ] && [ $PODYARD_GENERATION = 1 ] && kill -9 $$; sleep 600"
    for _ in range(3):
        job = cluster.submit({"command": ["sh", "-c", script], "elastic": {}, "grace": 0})
        cluster.until(job, lambda status: status.generation > 1)
        cluster.cancel_all()
    assert "failed 3 jobs in a row" in toys.host("host-1", "quarantined").reason
    assert cluster.client.undrain("host-1").state == "ready"
