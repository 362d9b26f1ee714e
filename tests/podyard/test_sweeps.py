import numpy as np
import pytest

from podyard import comparing, sweeps
from podyard.cli.job_source import job_source
from podyard.job_file import load_job
from podyard_proto.job_verbs import JobStatus
from podyard_proto.parsing import InvalidInput

JOB = {"command": ["true"]}


def specs(grid, job=JOB):
    return sweeps.combinations(job, sweeps.read_grid(grid))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3, 3e-4,1", [0.001, 0.0003, 1]),
        ("[64,64],[128]", [[64, 64], [128]]),
        ("\"a,b\",'[c',it's,don't", ["a,b", "[c", "it's", "don't"]),
        ('{a: 1, b: "}"},null,true,""', [{"a": 1, "b": "}"}, None, True, ""]),
    ],
)
def test_values_are_cut_at_the_commas_between_them(text, values):
    assert [spec.params["x"] for spec in specs([f"params.x={text}"])] == values


def test_values_from_python_arrive_as_they_are():
    values = [1e-7, 1e22, "1", "a,b", "é😀", None, [1e-5, "no"], {"k": False}, np.float32(0.5), ""]
    assert [spec.params["x"] for spec in specs({"params.x": values})] == values
    pairs = [(s.seed, s.env["A"]) for s in specs({"seed": np.arange(2), "env.A": ["x y", 3]})]
    assert pairs == [(0, "x y"), (0, "3"), (1, "x y"), (1, "3")]


@pytest.mark.parametrize(
    ("grid", "why"),
    [
        (["seed"], "takes FIELD=A,B"),
        (["seed=1,,2"], "a value is missing"),
        (["params.x=[1,2"], "brackets do not match"),
        (["seed=1", "seed=2"], "swept twice"),
        (["seed=1,-1"], r"with seed=-1"),
        ({"seed": "12"}, "a list of values"),
        ({"seed": []}, "no values"),
        ({"params.x": [float("nan")]}, "params.x"),
        ({f"params.{name}": range(100) for name in "abcd"}, "100,000,000 jobs"),
    ],
)
def test_a_bad_sweep_is_refused(grid, why):
    with pytest.raises(InvalidInput, match=why):
        specs(grid)


def test_commands_never_share_a_checkpoint_folder():
    def folders(job, grid):
        own = sweeps.with_own_folders(specs(grid, job | {"checkpoint": {"dir": "/c"}}), "s-1")
        return [spec.checkpoint.dir for spec in own]

    assert folders(JOB, ["seed=1,2"]) == ["/c/s-1-0", "/c/s-1-1"]
    assert folders(JOB, ["checkpoint.dir=/a,/b"]) == ["/a", "/b"]
    assert folders({"program": "a:b"}, ["seed=1,2"]) == ["/c", "/c"]


def test_only_what_differs_is_shown():
    def job(params, seed):
        return JobStatus("j-1", "n", "u", "pending", params=params, swept={"seed": seed})

    jobs = (
        job({"a": 1, "m": {"w": 1, "d": 2}}, 0),
        job({"a": 1, "m": {"w": True, "d": 2}, "x": None}, 1),
    )
    assert comparing.differences(jobs) == [
        {"m.w": 1, "seed": 0},
        {"m.w": True, "seed": 1, "x": None},
    ]
    modes = map(comparing.usual_mode, ("loss", "val/accuracy", "reward_loss", "accumulated"))
    assert list(modes) == ["min", "max", "min", "min"]


def test_a_python_file_is_a_script_unless_it_only_defines_a_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/my.train.py").write_text("def program(): ...\nprogram()")
    (tmp_path / "model.py").write_text("def program(): ...")
    script = load_job(job_source("run", ["sub/my.train.py", "--lr", "1"], ["--lr", "1"]))
    assert script.command == ("python", "sub/my.train.py", "--lr", "1")
    assert (script.name, script.workdir) == ("my-train", str(tmp_path))
    assert load_job(job_source("run", ["model.py"], [])).program == "model:program"
    with pytest.raises(InvalidInput, match="No such file"):
        job_source("run", ["missing.py"], [])
