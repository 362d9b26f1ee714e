"""A sweep from start to end on a secured cluster, and what another user sees of it."""

import csv
import json
from xml.etree import ElementTree

import pytest

from podyard import Client, PodyardError
from podyard_proto import search_verbs, subjects
from support import podyard, write_files
from support.secured import Secured

pytestmark = pytest.mark.slow

TRAIN = """
    import jax.numpy as jnp, numpy as np, optax, podyard

    def program(lr, note=""):
        return podyard.Train(
            init=lambda key: jnp.ones(2),
            loss=lambda w, batch, key: jnp.mean((batch * w) ** 2),
            optimizer=optax.sgd(lr),
            data=np.ones((8, 2), np.float32),
            batch_size=2,
            partitions=1,
        )
"""
COUNT = """
    import os, pathlib, sys
    file = pathlib.Path(os.environ["PODYARD_CHECKPOINT_DIR"], "runs")
    with file.open("a") as runs:
        runs.write("x")
    print(file.read_text(), *sys.argv[1:], len(os.environ["TOKEN"]))
"""


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    names = {"user": ["alice", "bob"], "admin": ["carol"], "host": ["h0"]}
    with Secured(tmp_path_factory.mktemp("secured"), **names) as cluster:
        cluster.start(*subjects.SERVICES, "h0")
        yield cluster


@pytest.fixture
def cli(secured, tmp_path):
    def run(*words, code=0, **env):
        done = podyard(*words, url=secured.url("alice"), cwd=tmp_path, env=env)
        assert done.returncode == code, done.stdout + done.stderr
        return (
            json.loads(done.stdout) if "--json" in words else done.stdout + done.stderr * bool(code)
        )

    return run


def test_a_sweep_is_compared_and_its_best_job_goes_on(secured, cli, tmp_path):
    write_files(tmp_path, {"train.py": TRAIN})
    grid = "--sweep", "params.lr=0.01,0.1"
    made = cli("submit", "train.py", "--set", "steps=5", *grid, "--json")
    sweep, (slow, fast) = made["sweep"], made["job_ids"]
    assert [job["params"] for job in cli("wait", sweep, "--json")] == [{"lr": 0.01}, {"lr": 0.1}]
    assert sweep in (listed := cli("jobs", "--name", "train"))
    assert ("2 completed" in listed, fast in listed) == (True, False)
    assert "lr=0.01" in cli("jobs", "--sweep", sweep)

    assert f"compare {sweep}" in podyard("compare", "train", url=secured.url("alice")).stderr
    assert "has no best checkpoint" in cli("fetch", fast, "--best", code=1)

    (tmp_path / "train.py").unlink()
    more = "--set", "steps=8", "--set", "params.note==$x$<b>"
    longer = cli("rerun", "train", "--resume", *more).strip()
    cli("wait", longer[:9])
    rows = cli("compare", sweep, longer, "--plot", "loss.svg", "--json")
    assert [row["job_id"] for row in rows] == [longer, fast, slow]
    assert ElementTree.parse(tmp_path / "loss.svg").getroot().tag.endswith("svg")
    table = list(
        csv.DictReader(cli("compare", sweep, longer, "--csv", "--mode", "max").splitlines())
    )
    assert [(row["lr"], row["note"]) for row in table] == [
        ("0.01", ""),
        ("0.1", ""),
        ("0.1", "'=$x$<b>"),
    ]
    assert float(table[0]["loss"]) == rows[-1]["metrics"]["loss"]
    assert "LR" in cli("compare", slow, fast)
    assert "loss" in cli("compare", sweep, "--metric", "los", code=2)
    assert len(cli("cancel", sweep, "--json")) == 2

    with Client(secured.url("alice")) as alice:
        history = [(row["step"], row["metrics"]["loss"]) for row in alice.history(longer)]
        curve = alice.curve(longer)
        assert list(zip(curve.steps, curve.values, strict=True)) == history
        assert curve.steps == (6, 7, 8)

    requests = {
        "find": (search_verbs.Find(fast), search_verbs.Found),
        "spec": (search_verbs.GetSpec(fast), search_verbs.Spec),
        "curve": (search_verbs.GetCurve(fast), search_verbs.Curve),
        "search": (search_verbs.Search(), search_verbs.SearchPage),
    }
    with Client(secured.url("bob")) as bob, Client(secured.url("bob"), user="alice") as posing:
        assert bob.search().total == bob.search(user="alice", sweep=sweep).total == 0
        for verb, (request, reply) in requests.items():
            with pytest.raises(PodyardError, match="may not act as 'alice'"):
                posing.request(verb, request, reply)
            if verb != "search":
                with pytest.raises(PodyardError, match="there is no job"):
                    bob.request(verb, request, reply)
        for word in (sweep, "train", fast[:9], fast):
            for ask in (bob.compare, bob.rerun, lambda job: bob.steer("cancel", job)):
                with pytest.raises(PodyardError, match="there is no job"):
                    ask(word)
    with Client(secured.url("admin")) as admin:
        assert len(admin.compare(sweep)) == 2
        with pytest.raises(PodyardError, match="only its owner"):
            admin.rerun(fast)


def test_a_rerun_is_compared_by_the_fields_of_its_sweep(cli):
    made = cli("submit", "--sweep", "env.LR=1,2", "--json", "--", "true")
    again = cli("rerun", made["job_ids"][0], "--set", "env.LR=3").strip()
    table = csv.DictReader(cli("compare", made["sweep"], again, "--csv").splitlines())
    assert sorted(row["env.LR"] for row in table) == ["1", "2", "3"]
    assert again not in cli("jobs", "--sweep", made["sweep"])


def test_a_script_is_run_again_with_its_secret_read_anew(secured, cli, tmp_path):
    write_files(tmp_path, {"count.py": COUNT})
    secret = "--set", "secrets=[TOKEN]"
    assert "x --fast 9" in cli("run", "count.py", *secret, "--", "--fast", TOKEN="123456789")
    assert "TOKEN is not set" in cli("rerun", "count", code=2)
    with Client(secured.url("alice")) as alice:
        assert alice.spec("count").env == {}
        for flags, printed in ((["--resume"], "xx --fast 10"), ([], "xxx --fast 10")):
            job_id = cli("rerun", "count", *flags, TOKEN="0123456789").strip()
            assert [line.text for line in alice.logs(job_id, follow=True)] == [printed]
