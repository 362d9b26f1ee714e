"""Replays of cases small enough to work by hand, through the command line."""

import csv
import json

import msgspec
import pytest

from podyard.cli import main
from podyard.simulator import Fault, Pool, TraceJob, simulate
from podyard_proto.job_verbs import Jobs
from podyard_shared.settings.cluster import ClusterSettings
from support.yard import Yard

TRACE = """job_id,submit_s,runtime_s,devices,user,queue,priority,estimate_s
a,0,90,3,ann,x,,
b,5,40,4,ann,y,,
c,10,70,1,bob,x,,85
d,20,10,1,bob,y,high,
e,30,20,2,ann,x,,
"""


@pytest.fixture
def run(tmp_path, capsys):
    def run(*flags, trace=TRACE, code=0):
        (tmp_path / "trace").write_text(trace)
        assert main(["simulate", str(tmp_path / "trace"), "--json", *map(str, flags)]) == code
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("flags", "starts"),
    [
        (["--no-backfill"], [0, 90, 130, 130, 130]),
        ([], [0, 90, 130, 20, 130]),
        (["--runtimes", "hidden"], [0, 90, 130, 130, 130]),
        (["--strategy", "sjf", "--no-backfill"], [0, 110, 150, 20, 90]),
        (["--strategy", "priority", "--no-backfill"], [0, 90, 130, 20, 130]),
    ],
)
def test_starts(run, tmp_path, flags, starts):
    summary = run("--devices", 4, "--jobs-out", tmp_path / "out.csv", *flags)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [float(row["start_s"]) for row in rows] == starts
    assert summary["mean_wait_s"] == summary["mean_delay_s"] == (sum(starts) - 65) / 5
    assert summary["utilization"] == 550 / (4 * summary["makespan_s"])


def test_known_run_times_are_forecast_exactly(run, tmp_path):
    summary = run("--devices", 4, "--no-backfill", "--eta", "--jobs-out", tmp_path / "out.csv")
    assert (summary["eta_mean_abs_error_s"], summary["eta_coverage"]) == (0, 1)
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines[0] == "job_id,start_s,finish_s,wait_s,wait_low_s,wait_high_s"
    assert lines[2] == "b,90,130,85,85,85"


def test_policies_are_compared_and_plotted(run, tmp_path):
    rows = run("--devices", 4, "--strategy", "fifo,SJF", "--plot", tmp_path / "plot.svg")
    assert [row["strategy"] for row in rows] == ["fifo", "sjf"]
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_each_preemption_is_charged(run):
    trace = "submit_s,runtime_s,devices\n0,9000,1\n4000,100,1\n"
    summary = run("--devices", 1, "--strategy", "least_served", "--restart-cost", "1m", trace=trace)
    assert (summary["preemptions"], summary["max_delay_s"], summary["mean_wait_s"]) == (1, 160, 0)


def test_sizes_are_rounded_up_on_a_pod(run):
    summary = run("--pod", "v5e-16", trace="submit_s,runtime_s,devices\n0,10,9\n0,10,3\n")
    assert (summary["makespan_s"], summary["utilization"]) == (20, (16 + 4) / 32)


def test_a_fault_stops_a_job_until_its_node_is_back():
    faults = [Fault("n1", 10, 30), Fault("n1", 20, 50)]
    result = simulate([TraceJob("a", 0, 100, 8)], Pool(8), faults=faults, restart_cost=5)
    assert (result.outcomes[0].finish_s, result.interruptions) == (145, 1)


def test_a_config_file_brings_in_the_queues():
    jobs = [TraceJob(name, 0, 10, 2, queue="x") for name in "ab"]
    limited = msgspec.convert({"queues": {"x": {"quota": 2, "borrow_limit": 0}}}, ClusterSettings)
    assert [job.start_s for job in simulate(jobs, Pool(4), limited).outcomes] == [0, 10]


def test_a_clusters_own_history_replays(run):
    yard = Yard(2)
    for job in [yard.submit(2), yard.submit(1)]:
        yard.wait(50)
        yard.finish(job)
    history = msgspec.json.encode(yard.ask(Jobs()).jobs).decode()
    assert [run("--devices", n, trace=history)["makespan_s"] for n in (2, 3)] == [100, 50]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--devices", 3], "line 3: job b needs 4 devices, and the pool has 3"),
        ([], "give either --devices"),
        (["--devices", 4, "--strategy", "fifi"], "did you mean 'fifo'?"),
        (["--devices", 4, "--plot", "plot.txt"], "must end in .png"),
    ],
)
def test_bad_input_is_named(run, flags, message):
    assert message in run(*flags, code=2)["error"]
