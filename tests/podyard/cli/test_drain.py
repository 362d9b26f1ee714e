import json

import pytest

from support import Cluster


def test_drain_warns_of_a_command_that_will_start_over(tmp_path):
    with Cluster(tmp_path / "cluster", hosts=1, devices_per_host=2) as cluster:
        sleep = {"command": ["sleep", "600"], "resources": {"devices_per_worker": 1}}
        plain, resumable = (cluster.submit(sleep | {"resumable": r}) for r in (False, True))
        for job in (plain, resumable):
            cluster.until(job, lambda status: any(worker.pid for worker in status.workers))
        warning = cluster.cli("drain", "host-0").stderr
        assert f"{plain} is a command that is not `resumable`" in warning
        assert resumable not in warning
        cluster.until(plain, lambda status: any("resumable" in text for text in status.warnings))


def test_a_cordoned_host_keeps_its_job_and_takes_no_other(tmp_path):
    with Cluster(tmp_path / "cluster", hosts=1, devices_per_host=2) as cluster:
        sleep = {"command": ["sleep", "600"], "resources": {"devices_per_worker": 1}}
        first = cluster.submit(sleep)
        cluster.until(first, lambda status: any(worker.pid for worker in status.workers))
        assert first in cluster.cli("cordon", "host-0").stdout
        assert "cordoned" in cluster.cli("hosts").stdout.splitlines()[1].split()[:2]
        with pytest.raises(TimeoutError, match=f"host-0 still holds {first}"):
            cluster.client.cordon("host-0", wait=True, timeout=0.6)
        second = cluster.submit(sleep)
        cluster.until(second, lambda status: "0 usable, without host-0" in status.reason)
        status = cluster.client.status(first)
        assert (status.state, status.generation) == ("running", 1)

        drained = json.loads(cluster.cli("drain", "host-0", "--wait", "--json").stdout)
        assert (drained["state"], drained["jobs"]) == ("draining", [])
        assert not cluster.client.undrain("host-0").cordoned
        cluster.until(second, lambda status: status.state == "running")
