"""The references and the generated files say what the code does."""

import re
import runpy
import tomllib

import pytest
import yaml
from msgspec import inspect

from podyard.cli import command_names
from podyard_proto.job import JobSpec
from podyard_proto.parsing import parse
from podyard_shared.settings.cluster import ClusterSettings
from support.paths import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def fields(kind, prefix=""):
    """Each dotted name, and whether its default is to be unset."""
    for field in kind.fields:
        name, inner = prefix + field.name, getattr(field.type, "types", [field.type])[0]
        if isinstance(getattr(inner, "value_type", None), inspect.StructType):
            name, inner = f"{name}.NAME", inner.value_type
        if isinstance(inner, inspect.StructType):
            yield from fields(inner, f"{name}.")
        else:
            yield name, field.default is None


@pytest.mark.parametrize("generator", ["docs/generate.py", "deploy/grafana/generate.py"])
def test_generated_files_are_current(generator):
    for path, text in runpy.run_path(ROOT / generator)["files"]().items():
        assert path.read_text() == text, f"{path.name} is stale; run `make generate`"


def test_every_setting_is_listed_with_its_default():
    rows = dict(re.findall(r"^\| `([\w.]+)` \| (?:`(.*?)` )?\|", page("settings.md"), re.M))
    assert {name: not default for name, default in rows.items()} == dict(
        fields(inspect.type_info(ClusterSettings))
    )
    given = tomllib.loads("".join(f"{name} = {text}\n" for name, text in rows.items() if text))
    required = {"provider": "local", "accelerator": "cpu"}
    given["provision"]["NAME"] |= required
    bare = {"queues": {"NAME": {}}, "provision": {"NAME": required}}
    assert parse(ClusterSettings, given) == parse(ClusterSettings, bare)


def test_every_field_of_a_job_is_in_the_manual():
    manual = "".join(map(page, ["jobs.md", "elasticity.md", "data.md"]))
    code = " ".join(re.findall(r"`[^`\n]+`", manual))
    names = {name.rpartition(".")[2] for name, _ in fields(inspect.type_info(JobSpec))}
    assert names - set(re.findall(r"\w+", code)) <= {"bundle"}  # Only the client sets it.


def test_every_command_is_listed():
    listed = re.findall(r"`(?:podyard )?(\w+)", page("commands.md"))
    assert set(command_names()) - set(listed) == set()


def test_every_alert_has_a_test_and_its_line_on_what_to_do():
    def read(name):
        return yaml.safe_load((ROOT / "deploy/prometheus" / name).read_text())

    actions = {
        r["alert"]: r["annotations"]["action"] for r in read("alerts.yml")["groups"][0]["rules"]
    }
    assert {test["name"] for test in read("alerts_test.yml")["tests"]} == actions.keys()
    rows = re.findall(r"^\| `(Podyard\w+)` \|.*\| (.*) \|$", page("operations.md"), re.M)
    assert dict(rows) == actions


@pytest.mark.parametrize("pattern", ["deploy/grafana/dashboards/*", "deploy/prometheus/alerts*"])
def test_queries_name_only_metrics_that_are_served(pattern):
    served = set(re.findall(r"`(podyard_\w+)`", page("metrics.md")))
    text = "".join(path.read_text() for path in ROOT.glob(pattern))
    used = {name.removesuffix("_bucket") for name in re.findall(r"podyard_\w+", text)}
    assert used and used <= served


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", page("architecture.md"))
    assert named and [name for name in named if not (ROOT / name).is_file()] == []


def test_the_architecture_page_shows_folders_that_exist():
    tree = page("architecture.md").partition("## The tree")[2]
    above, shown = {4: ROOT}, []
    for indent, name in re.findall(r"^( {4,})([\w/]+/)", tree, re.M):
        above[len(indent) + 2] = folder = above[len(indent)] / name
        shown.append(folder)
    assert shown and [folder for folder in shown if not folder.is_dir()] == []
