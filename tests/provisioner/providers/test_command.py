"""The `command` provider, with a site whose cloud is a folder."""

import json
import sys

import pytest

from podyard_proto.parsing import parse
from podyard_provisioner.joining import Admission
from podyard_provisioner.order_runner import OrderRunner
from podyard_provisioner.orders import Create, Delete, ListedPod, Site, Survey
from podyard_shared.settings.provision import PodSource

CREATE = """
import json, os, sys
given = {k[8:].lower(): v for k, v in os.environ.items() if k.startswith("PODYARD_")}
with open(os.path.join(sys.argv[1], given["pod"]), "x") as file:
    json.dump(given | {"name": given["pod"]}, file)
"""
LIST = 'cd "$0"; printf "[%s]" "$(for pod in $(ls); do cat $pod; echo; done | paste -sd,)"'


def site(folder, **changes):
    fields = {
        "provider": "command",
        "accelerator": "h100",
        "hosts": 2,
        "create": [sys.executable, "-c", CREATE, str(folder)],
        "delete": ["sh", "-c", 'rm -f "$0/$PODYARD_POD"', str(folder)],
        "list": ["sh", "-c", LIST, str(folder)],
    }
    return Site("gpus", parse(PodSource, fields | changes), "north")


async def answer(order):
    return await OrderRunner(Admission("nats://admin:secret@127.0.0.1")).answer(None, order)


async def test_a_pod_is_made_once_listed_and_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("PODYARD_CREDS", "/the/provisioner.nk")
    here = site(tmp_path)
    for _ in range(2):
        assert (await answer(Create(here, "pod-1", "ours"))).failure is None
    given = json.loads((tmp_path / "pod-1").read_text())
    assert (given["zone"], given["hosts"], given["accelerator"]) == ("north", "2", "h100")
    assert given["executor_flags"] == "--pod pod-1"
    assert "creds" not in given and "secret" not in str(given)
    assert (await answer(Survey(here))).found == (ListedPod("pod-1", "ours", "gpus"),)
    await answer(Delete(here, "pod-1"))
    assert (await answer(Survey(here))).found == () and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("accelerator", "more"), [("cpu", " --devices 3"), ("h100", "")])
async def test_only_cpu_hosts_are_told_how_many_devices_to_offer(tmp_path, accelerator, more):
    here = site(tmp_path, accelerator=accelerator, devices_per_host=3)
    await answer(Create(here, "pod-1", "ours"))
    assert json.loads((tmp_path / "pod-1").read_text())["executor_flags"] == f"--pod pod-1{more}"


@pytest.mark.parametrize(
    ("code", "failure"), [(10, "stock_out"), (11, "quota"), (75, "passing"), (1, "refused")]
)
async def test_an_exit_code_says_what_failed_and_the_last_line_why(tmp_path, code, failure):
    here = site(tmp_path, create=["sh", "-c", f"echo noise >&2; echo the cause >&2; exit {code}"])
    found = await answer(Create(here, "pod-1", "ours"))
    assert (found.failure, found.detail) == (failure, "the cause")


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (["true"], "must print a JSON list"),
        (["echo", '[{"name": "pod-1"}]'], "missing required field `owner`"),
        (["/no/such/program"], "cannot run /no/such/program"),
    ],
)
async def test_a_bad_list_is_an_error_and_not_an_empty_one(tmp_path, program, words):
    found = await answer(Survey(site(tmp_path, list=program)))
    assert found.failure == "refused" and words in found.detail


async def test_a_program_that_hangs_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr("podyard_provisioner.orders.TIMEOUT_S", 0.2)
    found = await answer(Survey(site(tmp_path, list=["sleep", "600"])))
    assert (found.failure, found.detail) == ("passing", "the call timed out")
