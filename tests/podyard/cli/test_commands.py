import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from podyard.cli import main
from podyard.cli.output import printable
from support import PODYARD, is_gone, wait_until, write_files


@pytest.fixture
def cli(cluster, capsys, monkeypatch, tmp_path):
    """Runs a command in this process, and gives its exit code, output and errors."""
    monkeypatch.setenv("PODYARD_URL", cluster.url)
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(words), *capsys.readouterr())


def test_a_job_from_submit_to_logs(cli, tmp_path):
    spec = 'command = ["sh", "-c", "echo $WORD $PODYARD_RANK/$PODYARD_WORLD_SIZE"]'
    write_files(tmp_path, {"greet.toml": f"{spec}\nresources.workers = 2"})
    submit = ("submit", "greet.toml", "--set", "env.WORD=hello", "--request-id", "r1")
    job = json.loads(cli(*submit, "--json")[1])["job_id"]
    assert cli(*submit)[1] == f"{job}\n"

    code, out, _ = cli("wait", job, "--json")
    assert (code, json.loads(out)["state"], json.loads(out)["name"]) == (0, "completed", "greet")
    assert json.loads(cli("--json", "status", job)[1]).keys() >= {
        *("job_id", "name", "state", "reason", "step", "steps", "generation", "workers"),
        *("metrics", "checkpoint", "start_eta_s", "finish_eta_s"),
    }
    assert re.search(r"^state +completed$", cli("status", job)[1], re.MULTILINE)
    assert "only a program that is taking steps" in cli("partitions", job)[2]
    assert re.search(rf"{job} +greet +completed", cli("jobs")[1])
    assert job in [status["job_id"] for status in json.loads(cli("jobs", "--json")[1])]
    assert sorted(cli("logs", job, "-f")[1].splitlines()) == [
        "[rank 0] hello 0/2",
        "[rank 1] hello 1/2",
    ]
    lines = json.loads(cli("logs", job, "--rank", "1", "--json")[1])
    assert [line["text"] for line in lines] == ["hello 1/2"]
    assert re.search(rf"scheduler +Submitted +{job}", cli("events", "--all")[1])
    assert f"{job} submitted by admin" in cli("events")[1]
    assert json.loads(cli("events", job, "--json")[1])[0]["type"] == "Submitted"


def test_a_dry_run_says_when_a_job_would_start_and_submits_nothing(cli, cluster, tmp_path):
    write_files(tmp_path, {"job.toml": 'command = ["true"]\nestimate = "10m"'})
    assert cli("submit", "job.toml", "--dry-run")[1].startswith("would start")
    hog = {"command": ["sleep", "600"], "estimate": "1h", "resources": {"workers": 3}}
    cluster.until(cluster.submit(hog), lambda status: status.state == "running")
    jobs = len(cluster.client.jobs())
    assert json.loads(cli("submit", "job.toml", "--dry-run", "--json")[1])["start_eta_s"] > 60
    assert re.match(r"would start in \d+[mh]", cli("submit", "job.toml", "--dry-run")[1])
    assert len(cluster.client.jobs()) == jobs


def test_steering_a_job_and_a_host(cli, cluster):
    job = cluster.submit(
        {"command": ["sleep", "600"], "resumable": True, "elastic": {"initial_workers": 1}}
    )
    cluster.until(job, lambda status: len(status.workers) == 1)
    assert cli("scale", job, "1")[:2] == (0, f"{job} will have 1 worker\n")
    assert cli("scale", job, "2")[:2] == (0, f"{job} will have 2 workers once there is room\n")
    assert cli("fetch", job, "--list")[1] == f"{job} has no outputs\n"
    host = cluster.until(job, lambda status: len(status.workers) == 2).workers[0].host
    assert json.loads(cli("drain", host, "--json")[1])["state"] == "draining"
    cluster.until(job, lambda status: host not in [worker.host for worker in status.workers])
    assert re.search(rf"{host} +draining +1 cpu", cli("hosts")[1])
    assert cli("undrain", host)[1].startswith(f"{host} is ready")
    assert cli("pause", job)[0] == 0
    cluster.until(job, lambda status: status.state == "paused" and not status.workers)
    assert cli("resume", job)[0] == 0
    assert cli("wait", job, "--timeout", "0.1s")[0] == 124
    assert cli("cancel", job)[0] == 0
    assert cli("wait", job)[0] == 1


@pytest.mark.parametrize(
    ("words", "exit_code", "message"),
    [
        (["stauts"], 2, "did you mean 'status'?"),
        (["status"], 2, "JOB"),
        (["status", "j-1", "--bogus"], 2, "--bogus"),
        (["status", "a.>"], 2, "is not allowed"),
        (["status", "j-none"], 1, "no job j-none"),
        (["logs", "j-none"], 1, "no job j-none"),
        (["drain", "nobody"], 1, "nobody"),
        (["scale", "j-0000000001", "0"], 2, "workers"),
        (["wait", "j-1", "--timeout", "soon"], 2, "not a duration"),
        (["submit", "missing.toml"], 2, "missing.toml: No such file"),
        (["submit", "job.toml", "--set", "retires=1"], 2, "did you mean 'retries'?"),
        (["submit", "job.toml", "--set", "workdir=gone"], 2, "gone is not a folder"),
        (["submit", "job.toml", "--set", "checkpoint.init_from=j-0"], 2, "no folder or job"),
        (["submit", "job.toml", "--set", "checkpoint.init_from=typo"], 2, "no folder or job"),
        (["submit", "job.toml", "--set", "params.x=" + "x" * 200_000], 2, "too large"),
        (["jobs", "--url", "http://127.0.0.1"], 2, "not a NATS URL"),
        (["run", "python", "main.py"], 2, "podyard run -- python main.py"),
        (["up", "--pod", "v5e-16", "--hosts", "2"], 2, "not both"),
    ],
)
def test_errors_name_the_cause_in_json_too(cli, tmp_path, words, exit_code, message):
    write_files(tmp_path, {"job.toml": 'command = ["true"]'})
    code, out, err = cli(*words, "--json")
    assert code == exit_code
    assert message in json.loads(out)["error"]
    assert message in err


def test_a_jobs_text_never_acts_on_the_terminal(cli, cluster):
    text = "[bold]x[/] \x1b[31mred\x1b[0m \x1b]0;title\x07 \x9b2J"
    job = cluster.submit({"command": ["sh", "-c", 'echo "$0" >&2; exit 3', text]})
    cluster.client.wait(job)
    assert cli("logs", job)[1].startswith(r"[rank 0] [bold]x[/] red \x1b]0;title\x07 \x9b2J")
    for words in (["status", job], ["jobs"], ["events", job], ["logs", job, "--json"]):
        out = cli(*words)[1]
        assert job in out or "bold" in out
        assert printable(out) == out
    assert json.loads(out)[0]["text"] == text


def test_run_follows_a_command_and_exits_as_it_did(cluster, tmp_path):
    write_files(tmp_path, {"word": "shipped"})
    done = cluster.cli("run", "--", "cat", "word", cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "[rank 0] shipped")
    done = cluster.cli("run", "--json", "--", "sh", "-c", "echo why; exit 7", cwd=tmp_path)
    status = json.loads(done.stdout)
    assert (done.returncode, status["state"]) == (1, "failed")
    assert "7" in status["reason"]
    assert "[rank 0] why" in done.stderr


def test_ctrl_c_cancels_the_job(cluster, tmp_path):
    words = ["run", "--url", cluster.url, "--", "sh", "-c", "sleep 600 & echo $!; wait"]
    with subprocess.Popen([*PODYARD, *words], cwd=tmp_path, stdout=subprocess.PIPE) as run:
        grandchild = int(run.stdout.readline().split()[-1])
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 130
    assert cluster.client.jobs()[-1].state == "cancelled"
    wait_until(lambda: is_gone(grandchild))


LINE = """
import numpy as np, optax, podyard

def program():
    return podyard.Train(
        init=lambda key: np.zeros(3, "f"), loss=lambda w, x, key: ((w - x) ** 2).mean(),
        optimizer=optax.sgd(0.1), data=np.ones((8, 3), "f"), batch_size=4, partitions=2,
    )
"""


def test_a_terminal_gets_a_progress_bar(cluster, tmp_path):
    write_files(tmp_path, {"line.py": LINE, "job.yaml": "program: line:program\nsteps: 1000"})
    screen, terminal = pty.openpty()
    environment = {"PODYARD_URL": cluster.url, "TERM": "xterm", "COLUMNS": "120"}
    shown = b""
    with subprocess.Popen(
        [*PODYARD, "run", "job.yaml"],
        cwd=tmp_path,
        env=os.environ | environment,
        stdout=terminal,
        stderr=terminal,
    ) as run:
        os.close(terminal)
        with open(screen, "rb", buffering=0) as reader, pytest.raises(OSError):
            while True:
                shown += reader.read(65536)
    text = printable(shown.decode())
    assert run.returncode == 0, text
    assert re.search(r"running ━.* \d+/1000  loss \S+  \S+s left", text)
    assert re.search(r"completed after \S+ at step 1000: loss", text)


def test_check_loads_the_program_without_a_cluster(capsys, tmp_path):
    write_files(tmp_path, {"line.py": LINE, "job.toml": "program = 'line:program'\nsteps = 5"})
    check = ["check", str(tmp_path / "job.toml"), "--json"]
    assert main(check) == 0
    verdict = json.loads(capsys.readouterr().out)
    assert (verdict["parameters"], verdict["partitions"], verdict["files"]) == (3, 2, 2)
    assert main([*check, "--set", "steps=null"]) == 2
    assert "steps" in json.loads(capsys.readouterr().out)["error"]


def test_neither_the_package_nor_any_command_imports_jax():
    script = (
        "import sys, podyard\n"
        "assert 'nats' not in sys.modules\n"
        "podyard.Train, podyard.Client\n"
        "import podyard.cli; assert podyard.cli.main(['--help']) == 0\n"
        "assert 'podyard.cli.commands.executor' in sys.modules\n"
        "import podyard_scheduler.service, podyard_layout.service, podyard_membership.service\n"
        "assert not {'jax', 'numpy'} & sys.modules.keys()\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
