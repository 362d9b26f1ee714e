"""`stacks`, `profile` and `exec` on a secured cluster."""

import json
import signal
import subprocess

import jax
import pytest

import podyard
from podyard import Client, InvalidInput, PodyardError
from podyard_proto import debug_verbs, subjects
from support import cluster, is_gone, wait_until, write_files
from support.paths import ROOT
from support.secured import Secured

SECRET = "hf_0123456789abcdef"
#: Rank 0 is in Python. Rank 1 is in native code that never gives up the interpreter's lock.
STUCK = """
import ctypes, os, signal, subprocess

def wait_for_peers():
    open("ready", "w").close()
    signal.pause()

def read_shard():
    open("ready", "w").close()
    while True:
        ctypes.PyDLL(None).getchar()

subprocess.Popen(["sleep", "1000"])
os.dup2(os.pipe()[0], 0)
(read_shard if os.environ["PODYARD_RANK"] == "1" else wait_for_peers)()
"""
REPORTER = """
import itertools, time, jax, podyard

x = jax.numpy.ones((8, 8))
for step in itertools.count(1):
    with jax.profiler.TraceAnnotation(f"my-step-{step}"):
        podyard.report(step, loss=(x @ x).sum())
        time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    names = {"user": ["alice", "bob"], "host": ["h0", "h1"]}
    with Secured(tmp_path_factory.mktemp("secured"), **names) as secured:
        secured.start(*subjects.SERVICES, "h0", "h1")
        yield secured


@pytest.fixture(scope="module")
def alice(secured):
    with Client(secured.url("alice")) as client:
        yield client


@pytest.fixture(scope="class")
def stuck(alice, tmp_path_factory):
    workdir = write_files(tmp_path_factory.mktemp("code"), {"main.py": STUCK})
    spec = {"command": ["python", "main.py"], "workdir": workdir, "resources": {"workers": 2}}
    job = alice.submit(spec | {"secrets": ["MY_TOKEN"], "env": {"MY_TOKEN": SECRET}})
    wait_until(lambda: sum(bool(worker.pid) for worker in alice.status(job).workers) == 2)
    for rank in 0, 1:
        alice.exec(job, ["sh", "-c", "until [ -e ready ]; do sleep 0.02; done"], rank=rank)
    yield job
    alice.cancel(job)
    alice.wait(job, timeout=60)


def start_exec(secured, job, script):
    """The real command, once the script has printed a pid."""
    words = [*cluster.PODYARD, "exec", job, "--url", secured.url("alice"), "--", "sh", "-c", script]
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return process, int(process.stdout.readline())


def events_in(file):
    trace = jax.profiler.ProfileData.from_file(str(file))
    return {e.name for plane in trace.planes for line in plane.lines for e in line.events}


class TestACommandThatIsStuck:
    def test_stacks_show_where_each_rank_is(self, secured, alice, stuck):
        done = cluster.podyard("stacks", stuck, url=secured.url("alice"))
        assert done.returncode == 0, done.stderr
        for rank, place in enumerate(["main.py:6 in wait_for_peers", "main.py:11 in read_shard"]):
            title = f"rank {rank}: worker, main thread"
            assert f"{title}\n    main.py:15 in <module>\n    {place}\n" in done.stdout
        assert "ranks 0-1: sleep, main thread\n    sleep is sleeping" in done.stdout
        assert len(alice.stacks(stuck).groups) == 3
        assert (alice.status(stuck).state, alice.status(stuck).generation) == ("running", 1)

    def test_exec_has_the_workers_place_and_masks_secrets(self, secured, alice, stuck):
        script = f'echo "$PODYARD_RANK $MY_TOKEN" *.py; printf oops >&2; exit 7 # {SECRET}'
        words = "exec", stuck, "--rank", 1, "--", "sh", "-c", script
        done = cluster.podyard(*words, url=secured.url("alice"))
        assert (done.returncode, done.stdout, done.stderr) == (7, "1 $MY_TOKEN main.py\n", "oops")
        events = cluster.podyard("events", stuck, url=secured.url("alice")).stdout
        assert "runs for alice beside rank 1: sh -c" in events and "7 # $MY_TOKEN" in events

    def test_exec_passes_on_much_output_whole(self, alice, stuck):
        result = alice.exec(stuck, ["seq", "400000"])
        assert result.stdout.split() == [str(number + 1) for number in range(400_000)]

    def test_mistakes_are_named(self, alice, stuck, tmp_path):
        missing = alice.exec(stuck, ["no-such-program"])
        assert missing.exit_code == 127 and "cannot run 'no-such-program'" in missing.stderr
        with pytest.raises(InvalidInput, match="no rank 2, only ranks 0-1"):
            alice.exec(stuck, ["true"], rank=2)
        with pytest.raises(PodyardError, match=r"has not called podyard\.report"):
            alice.profile(stuck, to=tmp_path)
        with pytest.raises(InvalidInput, match="steps"):
            alice.profile(stuck, 0, to=tmp_path)

    def test_a_repeated_request_runs_once(self, alice, stuck):
        request = debug_verbs.Exec(stuck, "again", ("sh", "-c", "echo ran >> runs"))
        for _ in range(2):
            host = alice.request("exec", request, debug_verbs.ExecStarted).host
        read = debug_verbs.ReadExec(stuck, "again", host)
        wait_until(
            lambda: alice.request("exec-output", read, debug_verbs.ExecOutput).exit_code == 0
        )
        assert alice.exec(stuck, ["cat", "runs"]).stdout == "ran\n"

    def test_another_user_is_refused_each_verb(self, secured, alice, stuck):
        host = alice.request(
            "exec", debug_verbs.Exec(stuck, "hers", ("ls",)), debug_verbs.ExecStarted
        ).host
        requests = [
            ("stacks", debug_verbs.Stacks(stuck), debug_verbs.StackGroups),
            ("profile", debug_verbs.Profile(stuck, "his"), debug_verbs.Profiled),
            ("profile", debug_verbs.Profile(stuck, "his", hosts=(host,)), debug_verbs.Profiled),
            ("exec", debug_verbs.Exec(stuck, "his", ("touch", "bobs")), debug_verbs.ExecStarted),
            ("exec-output", debug_verbs.ReadExec(stuck, "hers", host), debug_verbs.ExecOutput),
        ]
        with Client(secured.url("bob")) as bob, Client(secured.url("bob"), user="alice") as posing:
            for request in requests:
                with pytest.raises(PodyardError, match=f"there is no job {stuck}"):
                    bob.request(*request)
                with pytest.raises(PodyardError, match="may not act as 'alice'"):
                    posing.request(*request)
        assert alice.exec(stuck, ["test", "-e", "bobs"]).exit_code == 1

    def test_exec_ends_at_ctrl_c_and_with_the_job(self, secured, alice, stuck):
        script = "setsid sleep 1000 & echo $!; wait"
        process, pid = start_exec(secured, stuck, script)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
        assert process.returncode == 130
        wait_until(lambda: is_gone(pid), timeout=30)

        process, pid = start_exec(secured, stuck, script)
        alice.cancel(stuck)
        assert f"{stuck} has ended" in process.communicate(timeout=60)[1]
        assert process.returncode == 137 and is_gone(pid)
        alice.wait(stuck, timeout=60)
        with pytest.raises(PodyardError, match="is not running; it is cancelled"):
            alice.stacks(stuck)


@pytest.mark.slow
def test_a_program_that_is_looked_into_has_the_bits_of_a_run_here(secured, alice, tmp_path):
    spec = {"program": "toy:program", "workdir": str(ROOT / "tests/programs"), "steps": 10**6}
    job = alice.submit(spec | {"resources": {"workers": 2}})
    wait_until(lambda: alice.status(job).step, timeout=120)
    main = [group for group in alice.stacks(job).groups if group.is_main]
    assert sorted(rank for group in main for rank in group.ranks) == [0, 1]
    assert all(any("in take_step" in frame for frame in group.frames) for group in main)
    words = "profile", job, "--steps", 2, "--to", tmp_path / "trace"
    done = cluster.podyard(*words, url=secured.url("alice"))
    assert done.returncode == 0, done.stderr
    assert f"xprof --logdir {tmp_path}/trace" in done.stdout
    traces = sorted(tmp_path.glob("trace/plugins/profile/*/*.xplane.pb"))
    assert [trace.name for trace in traces] == ["rank-0.xplane.pb", "rank-1.xplane.pb"]
    assert all(any("dot" in name for name in events_in(trace)) for trace in traces)
    assert alice.exec(job, ["printenv", "PODYARD_RANK"], rank=1).stdout == "1\n"
    status = alice.status(job)
    assert status.generation == 1 and not any("recovery" in text for text in status.warnings)

    alice.pause(job)
    wait_until(lambda: (now := alice.status(job)).state == "paused" and now.checkpoint)
    paused = alice.status(job)
    (file := tmp_path / "job.json").write_text(json.dumps(spec | {"steps": paused.step}))
    words = "run", file, "--here", "--json", "--set", "params.pace=0"
    here = cluster.podyard(*words, env={"XDG_DATA_HOME": str(tmp_path)})
    assert here.returncode == 0, here.stderr
    paths = paused.checkpoint, json.loads(here.stdout)["checkpoint"]
    theirs, ours = ([a.tobytes() for a in jax.tree.leaves(podyard.load(p))] for p in paths)
    assert theirs == ours


@pytest.mark.slow
def test_a_command_that_reports_is_profiled_for_whole_steps(alice, tmp_path):
    workdir = write_files(tmp_path / "code", {"main.py": REPORTER})
    job = alice.submit({"command": ["python", "main.py"], "workdir": workdir, "max_output_gb": 0})
    wait_until(lambda: alice.status(job).step, timeout=120)
    for to in "first", "second":
        profile = alice.profile(job, 4, tmp_path / to)
        (rank,), (trace,) = profile.ranks, tmp_path.glob(f"{to}/**/*.xplane.pb")
        steps = range(rank.first_step, rank.last_step)
        assert len(steps) >= 3 and {f"my-step-{step}" for step in steps} <= events_in(trace)
    assert alice.stacks(job).groups[0].frames[0].startswith("main.py:")
    assert alice.status(job).generation == 1
    alice.cancel(job)
