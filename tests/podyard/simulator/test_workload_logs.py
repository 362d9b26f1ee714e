"""Other schedulers' logs, with the records that real ones have."""

import pytest

from podyard.simulator import Skipped, read_trace
from podyard_proto.parsing import InvalidInput

SACCT = """JobID|JobName|User|State|Timelimit|Elapsed|Submit|AllocTRES
7|a|b|ann|COMPLETED|2-00:00:00|1-01:00:00|2024-03-01T09:00:00|cpu=64,gres/gpu:h100=8,gres/gpu=8
7.batch|batch||COMPLETED||1-01:00:00|2024-03-01T09:00:05|cpu=64,gres/gpu=8
8_1|"eval|bob|TIMEOUT|UNLIMITED|10:30|2024-03-01T09:30:00|cpu=4,gres/gpu:a=1,gres/gpumem=80G
9|copy|bob|COMPLETED|01:00:00|00:00:09|2024-03-01T09:31:00|cpu=2,mem=4G
10|eval|bob|CANCELLED by 1|01:00:00|00:00:00|2024-03-01T09:32:00|
11|eval|bob|RUNNING|01:00:00|00:05:00|2024-03-01T09:33:00|cpu=4,gres/gpu=1
12|eval|bob|FAILED|01:00:00|INVALID|2024-03-01T09:34:00|cpu=4,gres/gpu=1
13|cut sho
"""
REST = "-1 -1 4 3600 -1 1 7 1 -1 2 -1 -1 -1"


def read(tmp_path, text):
    (tmp_path / "log").write_bytes(text.encode())
    jobs = read_trace(tmp_path / "log", skipped := Skipped())
    return [(j.job_id, j.submit_s, j.runtime_s, j.devices, j.estimate_s) for j in jobs], skipped


@pytest.mark.parametrize("end", ["\n", "\r\n", "|\n"])
def test_sacct_gives_the_ended_jobs_with_their_gpus(tmp_path, end):
    jobs, skipped = read(tmp_path, SACCT.replace("\n", end))
    assert jobs == [("7", 0, 90_000, 8, 172_800), ("8_1", 1800, 630, 1, None)]
    assert skipped.reasons == {"never ran or had not ended": 2, "had no accelerator": 1}
    assert skipped.unreadable == 2
    assert "line 8: elapsed is 'INVALID'" in skipped.describe()


def test_sacct_of_a_cluster_without_gpus_counts_cpus(tmp_path):
    text = "JobIDRaw,Submit,Start,End,NCPUS\n1,1700000000,1700000010,1700000070,16\n"
    assert read(tmp_path, text)[0] == [("1", 0, 60, 16, None)]


def test_a_few_bad_records_of_swf_are_skipped_and_counted(tmp_path):
    good = "".join(f"{n} {n}0 5 100 4 {REST}\n" for n in (2, 3, 4))
    jobs, skipped = read(tmp_path, f"1 10 5\n{good}5 50 5 -1010 4 {REST}\n6 60 5 -1 4 {REST}\n")
    assert [job[0] for job in jobs] == ["2", "3", "4"]
    assert (skipped.unreadable, skipped.total) == (2, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("JobID|JobName|AllocCPUS|State\n1|a|1|COMPLETED\n", "no Submit column; export it with"),
        ("JobID    State   Submit\n----- ----- -----\n", "aligned output; export it with"),
        (f"1 10 5 100 4 {REST}\nsome\nprose\n", "line 2: 1 fields.*most of its records"),
    ],
)
def test_a_log_that_cannot_be_replayed_is_refused(tmp_path, text, message):
    with pytest.raises(InvalidInput, match=message):
        read(tmp_path, text)
