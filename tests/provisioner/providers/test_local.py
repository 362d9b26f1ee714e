"""The `local` provider, with a real executor. Whole runs are in tests/system."""

from podyard_proto.parsing import parse
from podyard_provisioner.joining import JoinDetails
from podyard_provisioner.orders import Create, Site
from podyard_provisioner.providers.local import FOLDER_VARIABLE, LocalProvider, executors_in
from podyard_shared.settings.provision import PodSource
from support import eventually


async def test_a_pod_whose_executor_cannot_start_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    settings = parse(PodSource, {"provider": "local", "accelerator": "cpu"})
    provider, site = LocalProvider(), Site("spot", settings, "")
    await provider.create(Create(site, "pod-1", "ours"), JoinDetails(url="", token="mistyped"))
    await eventually(lambda: (tmp_path / "pod-1/pod-1-0.log").read_text())
    await eventually(lambda: not executors_in(tmp_path))
    (found,) = await provider.survey(site)
    assert found.state == "dead" and "executors ended: that is no token" in found.detail
