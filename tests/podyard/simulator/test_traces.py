"""A trace reads the same however it was saved, or the line at fault is named."""

import gzip

import pytest

from podyard.simulator import Pool, TraceJob, engine, read_trace, simulate
from podyard_proto.parsing import InvalidInput
from podyard_shared.settings.cluster import ClusterSettings

PLAIN = "job_id,submit_s,runtime_s,devices,user\n1,0,1200.5,8,zoë\n2,3000,60,1,\n"


def read(tmp_path, data, name="trace.csv"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    jobs = read_trace(tmp_path / name)
    return [(job.job_id, job.submit_s, job.runtime_s, job.devices, job.user) for job in jobs]


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r").encode("cp1252"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.encode("utf-16-le"),
        ("\ufeff" + PLAIN).encode("utf-16-be"),
        PLAIN.replace("\n2,", "\n2.0,") + "Total,3000,1260.5,9,\n",
        gzip.compress(PLAIN.encode(), mtime=0),
        "sep=;\nJob ID;Submit (s);Runtime S;DEVICES;User\n1;0;1.200,5;8;zoë\n2;3.000;60;1,0;\n",
        'Jobs,,\n\nuser,devices,runtime_s,submit_s,job_id,\n,1,1m,3E+03,2,\nzoë,8,"1,200.5",0,1,\n,,,',
    ],
)
def test_spellings(tmp_path, data):
    assert read(tmp_path, data) == [("1", 0, 1200.5, 8, "zoë"), ("2", 3000, 60, 1, "")]


def test_standard_workload_format_drops_jobs_that_never_ran(tmp_path):
    rest = "-1 -1 4 3600 -1 1 7 1 -1 2 -1 -1 -1"
    text = f"; Computer: a, b\n 1 10 5 100 4 {rest}\n 2 20 5 -1 4 {rest}\n 3 30 5 50 -1 {rest}\n"
    assert read(tmp_path, text, "log") == [("1", 10, 100, 4, "7"), ("3", 30, 50, 4, "7")]
    assert read_trace(tmp_path / "log")[0].estimate_s == 3600


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PLAIN + "\n3,soon,1,1\n", "line 5: submit_s is 'soon'"),
        (PLAIN + "3,1,-5,1\n", "line 4: runtime_s is '-5'"),
        (PLAIN + "3,1,nan,1\n", "line 4: runtime_s is 'nan'"),
        (PLAIN + "3,1,1,1.5\n", "line 4: devices is '1.5'"),
        (PLAIN + "3,1\n", "line 4: runtime_s is empty"),
        (PLAIN + "3,1,200,1,1,ann\n", "line 4: 6 fields"),
        ("submit_s;runtime_s;devices\n1.200;5;1\n", "line 2: submit_s is '1.200'"),
        ("submit_s,runtime,devices\n", "no header line with the columns runtime_s"),
        ("submit_s,runtime_s,devices\n", "there is no job"),
        (b"", "no header line"),
        (PLAIN.encode("utf-16")[:-1], "save it as UTF-8"),
    ],
)
def test_faults_are_named(tmp_path, data, message):
    with pytest.raises(InvalidInput, match=message):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gzip.compress(bytes(2**20)) * 1000, "limits are 64 MiB"),
        (lambda: gzip.compress(b"\n" * 2**20), "1,000,000 lines"),
        (lambda: PLAIN + "," * 200_000, "line 4: it has over 100,000 characters"),
        (lambda: PLAIN + "3,1," + "1" * 90_000 + "?,1\n", "line 4: runtime_s is '111"),
        (lambda: PLAIN + "3,1,1e308,1\n", "line 4: runtime_s is '1e308'; expected at most"),
    ],
)
def test_a_file_that_would_blow_up_is_refused(tmp_path, make, message):
    with pytest.raises(InvalidInput, match=message):
        read(tmp_path, make())


def test_a_replay_that_would_not_end_is_refused(monkeypatch):
    monkeypatch.setattr(engine, "_SPARE_INSTANTS", 10)
    monkeypatch.setattr(engine, "_INSTANTS_PER_JOB", 10)
    jobs = [TraceJob(name, 0, 1e12, 8, user=name) for name in "ab"]
    with pytest.raises(InvalidInput, match=r"job a runs for 1e\+12 s"):
        simulate(jobs, Pool(8), ClusterSettings(strategy="least_served"))
