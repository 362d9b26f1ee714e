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
