"""What a terminal shows: `podyard top` and completion."""

import subprocess

import pytest

from podyard.cli import main
from podyard.cli.drawing.top_frame import bars, frame, resample
from podyard.cli.top_state import LossCurve, Overview
from podyard_layout.emulation import emulate
from podyard_proto.job_verbs import JobStatus, QueueStatus
from podyard_proto.layout_verbs import MappedHost, PodStatistics


def crowded():
    seen, text = Overview(), "字" * 60 + "\x1b]0;title\x07\nmore"
    for n in range(40):
        state, metrics = "running" if n < 30 else "pending", {"loss": -1.234e-300}
        seen.jobs.append(
            JobStatus(f"j-{n:010x}", "n" * 63, "ann", state, text, step=10**9, steps=2 * 10**9,
                      metrics=metrics)
        )  # fmt: skip
        seen.queues.append(QueueStatus("q" * 63, "least_served", n, n, 1e6, 1e4, 9, 0, 0, 0, None))
        seen.events.append({"type": "HostChanged", "time": 0, "host": f"h{n}", "state": "lost",
                            "reason": text})  # fmt: skip
    for job, points in zip(seen.jobs, ([1.0], [1e30, -1e30, 0]), strict=False):
        curve = seen.curves[job.job_id] = LossCurve()
        for step, loss in enumerate(points):
            curve.add(step, loss)
    seen.hosts = [
        MappedHost(info, "ready", True, "", "cool", None, ()) for info in emulate("v5p-1024")
    ]
    info = seen.hosts[0].info
    seen.pods = [
        PodStatistics(info.pod, info.kind, info.pod_topology, 512, 0, 512, 0, 512, None, 0)
    ]
    return seen


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60), (30, 5), (1, 1)])
@pytest.mark.parametrize("make", [Overview, crowded])
def test_a_frame_fits_the_terminal_and_nothing_in_it_acts_on_it(make, width, height):
    lines = frame(make(), width, height)
    assert 0 < len(lines) <= height
    assert max(line.cell_len for line in lines) <= width
    assert all(line.plain.isprintable() for line in lines)


def test_every_section_has_room_on_a_crowded_small_terminal():
    text = "\n".join(line.plain for line in frame(crowded(), 80, 24))
    for expected in ("JOB", "LOSS j-", "QUEUE", "POD", "EVENTS", "h39 is lost", "more lines"):
        assert expected in text


def test_a_long_curve_stays_small_and_keeps_its_shape():
    curve = LossCurve()
    for step in range(20_000):
        curve.add(step, None if step % 7 == 0 else 20_000 - step)
    assert len(curve.points()) <= 400
    assert bars(resample(curve.points(), 4), 2) == ["█▃  ", "██▆▁"]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("us", "usage"), ("usage --cs", "--csv"), ("map --by te", "temperature")],
)
def test_bash_completes(typed, offered, capsys, tmp_path):
    assert main(["completion", "bash"]) == 0
    press_tab = f"""
        COMP_WORDS=(podyard {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p podyard | sed 's/.*-F //; s/ .*//'); echo "${{COMPREPLY[@]}}"
    """
    script = capsys.readouterr().out + press_tab
    done = subprocess.run(["bash"], input=script, capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.split() == [offered], done.stderr
