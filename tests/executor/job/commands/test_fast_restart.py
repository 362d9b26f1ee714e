"""Forking a script from a template of its imports, and what is done where that is unsafe."""

import os
import sys
from types import SimpleNamespace

import pytest

from podyard_executor.common import snapshot_slots
from podyard_executor.common.protocol import Context
from podyard_executor.job.commands.command_worker import CommandWorker
from podyard_executor.job.commands.fast_restart import split_python
from podyard_executor.job.commands.hosting import CommandHosting
from podyard_executor.processes.process_tree import ProcessSetup, job_environment
from podyard_proto.hosts import Generation, Member, Peer
from podyard_proto.inventory import Share
from podyard_proto.job import JobSpec
from support.cluster import write_files

MAIN = """
import os, sys
{before}
is_forked = "library" in sys.modules
import library, numpy.random, own, podyard
podyard.report(1)
print(is_forked, library.seen, own.generation, __name__, *sys.argv[1:], numpy.random.random())
"""
OWN = "import os; generation = os.environ['PODYARD_GENERATION']"


@pytest.fixture
async def start_thrice(tmp_path):
    """Runs a script in three generations. Gives the words that each printed, and the warning."""
    slot = snapshot_slots.Slot.create()

    async def run(library, before="", words=("main.py", "word")):
        files = {"main.py": MAIN.format(before=before), "own.py": OWN}
        write_files(tmp_path, files | {"site-packages/library.py": f"import os\n{library}"})
        spec = JobSpec(command=(sys.executable, *words))
        workspace = SimpleNamespace(folder=tmp_path, executables=tmp_path / "executables")
        context = Context("j", spec, "a", "token", (slot.fd,), str(workspace.executables))
        saver, lines = SimpleNamespace(in_use=()), []
        output = SimpleNamespace(
            line=lambda text, stream, *_: stream == "stdout" and lines.append(text.split()),
            rows=lambda *_: None,
            store_spare_rows=lambda: None,
        )
        hosting = CommandHosting(context, workspace, saver, lambda: context, repr, lambda: None)
        paths = {"PYTHONPATH": str(tmp_path / "site-packages")}
        setup = ProcessSetup(tmp_path, job_environment(os.environ, paths))
        try:
            for number in (1, 2, 3):
                generation = Generation(number, (Member(Share("a", (0,)), Peer("a", "", 0)),), 0)
                worker = CommandWorker(spec, generation, 0, output, lambda: None)
                exit = await hosting.run(worker, setup, {"PODYARD_GENERATION": str(number)})
                assert exit.kind == "finished", exit.detail
            return lines, hosting.warnings().get("fork", "")
        finally:
            await hosting.close()

    yield run
    os.close(slot.fd)


@pytest.mark.parametrize("words", [("-u", "main.py", "word"), ("-m", "main", "word")])
async def test_a_fork_runs_the_script_as_a_new_process_would(start_thrice, words):
    lines, warning = await start_thrice(
        "seen = os.getenv('MODE')", "os.environ['MODE'] = 'a'", words
    )
    assert [line[:5] for line in lines] == [
        [str(number > 1), "a", str(number), "__main__", "word"] for number in (1, 2, 3)
    ]
    assert len({line[5] for line in lines}) == 3
    assert not warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "before", "words"),
    [
        (
            "seen = os.environ['PODYARD_GENERATION']",
            "",
            "`import library` reads PODYARD_GENERATION",
        ),
        (
            "seen = os.environ['MODE']",
            "os.environ['MODE'] = os.environ['PODYARD_GENERATION']",
            "`import library` reads MODE, which the script varies",
        ),
        (
            "import threading, time; seen = os.getenv('PODYARD_GENERATION')\n"
            "threading.Thread(target=time.sleep, args=[99], name='pump', daemon=True).start()",
            "",
            "`import library` starts a thread (pump)",
        ),
    ],
    ids=["gang's variable", "script's variable", "thread"],
)
async def test_an_unsafe_import_is_named_and_done_afresh(start_thrice, library, before, words):
    lines, warning = await start_thrice(library, before)
    assert [line[:2] for line in lines] == [["False", str(number)] for number in (1, 2, 3)]
    assert words in warning


@pytest.mark.parametrize(
    "command", [["sh", "main.py"], ["python"], ["python", "-c", "x.py"], ["python", "-i", "x.py"]]
)
def test_other_commands_are_not_forked(command):
    assert split_python(command) is None
