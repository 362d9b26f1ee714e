"""Every example in the manual is run, or where it is a fragment, checked against the code."""

import ast
import doctest
import inspect
import re
import runpy
import shlex
import tomllib

import pytest

import podyard
from podyard.cli import build_app
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput, parse
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.settings.topology import Topology
from support import Cluster
from support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    return [text for language, text in _FENCED.findall(page.read_text()) if language in languages]


def prose(page):
    return _FENCED.sub("", page.read_text())


@pytest.fixture(scope="module")
def app():
    return build_app()


@every_page
def test_toml_is_a_job_a_config_or_a_topology(page):
    for text in blocks(page, "toml"):
        document, errors = tomllib.loads(text), []
        if "requirements" in document:  # The client replaces each `-r FILE` with that file's lines.
            document["requirements"] = [r for r in document["requirements"] if r[:3] != "-r "]
        job = document if "command" in document else {"program": "a:b"} | document
        for kind, given in ((JobSpec, job), (ClusterSettings, document), (Topology, document)):
            try:
                parse(kind, given)
            except InvalidInput as error:
                errors.append(error)
        assert len(errors) < 3, (text, errors)


@every_page
def test_python_calls_podyard_as_it_can_be_called(page):
    for text in blocks(page, "python"):
        if text.startswith(">>> client"):  # Its answer is some cluster's.
            text = "\n".join(re.findall(r"^>>> (.*)", text, re.M))
        if text.startswith(">>>"):
            example = doctest.DocTestParser().get_doctest(text, {"podyard": podyard}, "", None, 0)
            assert doctest.DocTestRunner().run(example).failed == 0
            continue
        for node in ast.walk(ast.parse(text)):
            match node:
                case ast.Call(ast.Attribute(ast.Name("podyard" | "client" as owner), name)):
                    called = getattr(podyard if owner == "podyard" else podyard.Client, name)
                    keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
                    inspect.signature(called).bind_partial(*node.args, **keywords)


@every_page
def test_command_lines_parse(page, app):
    lines = "".join(blocks(page, "sh", "console")).replace("\\\n", " ")
    for line in re.findall(r"^(?:\$ |sudo |\w+=\S+ )*podyard ([^#|>&\n]+)", lines, re.M):
        app.parse_args(shlex.split(line), print_error=False, exit_on_error=False)
    for name, rest in re.findall(r"`podyard\s+([a-z]+)([^`]*)`", prose(page)):
        command = app[name]
        while (rest.split() or [""])[0] in set(command) - {"--help"}:
            command, rest = command[rest.split()[0]], " ".join(rest.split()[1:])
        if command.default_command:
            known = {
                n for argument in command.assemble_argument_collection() for n in argument.names
            }
            flags = re.findall(r"--[a-z][\w-]*", rest.partition(" -- ")[0])
            assert set(flags) <= {*known, "--help"}, name


@every_page
def test_make_targets_exist(page):
    targets = re.findall(r"^([\w%-]+):", (ROOT / "Makefile").read_text(), re.M)
    targets += [f"benchmark-{path.stem}" for path in ROOT.glob("benchmarks/*.py")]
    named = re.findall(r"`make ([a-z_-]+)[` ]", prose(page))
    named += re.findall(r"^(?:\$ )?make ([a-z_-]+)", "".join(blocks(page, "sh", "console")), re.M)
    assert set(named) <= set(targets)


@pytest.mark.slow
def test_the_readmes_job_runs_in_the_manuals_sweep(tmp_path, monkeypatch):
    folder = tmp_path / "job"
    folder.mkdir()
    for text in blocks(ROOT / "README.md", "python", "toml"):
        if named := re.match(r"# (\w+\.(?:py|toml))\n", text):
            (folder / named[1]).write_text(text)
    (sweep,) = [text for text in blocks(ROOT / "docs/jobs.md", "python") if "Client()" in text]
    (tmp_path / "sweep.py").write_text(sweep)
    with Cluster(tmp_path / "cluster", hosts=1) as cluster:
        monkeypatch.chdir(folder)
        monkeypatch.setenv("PODYARD_URL", cluster.url)
        losses = runpy.run_path(tmp_path / "sweep.py", {"podyard": podyard})["losses"]
        own_loop = cluster.completed(cluster.client.submit({"command": ["python", "main.py"]}))
    assert own_loop.step == 500 and own_loop.metrics["loss"] < 1e-6
    assert losses[-1] < losses[0] / 10
