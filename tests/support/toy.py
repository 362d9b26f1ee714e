"""Running tests/programs/toy.py, and holding its results against an undisturbed run's."""

from pathlib import Path

from support.paths import PROGRAMS
from support.waiting import wait_until

FOR_EVER = 10**6


def digest(checkpoint):
    """Of every array in a checkpoint."""
    import jax
    import xxhash

    import podyard

    leaves = jax.tree.leaves_with_path(podyard.load(checkpoint))
    return {jax.tree_util.keystr(p): xxhash.xxh3_64_hexdigest(a.tobytes()) for p, a in leaves}


class Toys:
    def __init__(self, cluster, folder):
        self.cluster, self.client, self.folder = cluster, cluster.client, folder

    def submit(self, steps=FOR_EVER, params=None, **spec):
        params = {"switches": str(self.folder)} | (params or {})
        spec = {"program": "toy:program", "workdir": str(PROGRAMS), "steps": steps} | spec
        return self.client.submit(spec | {"params": params}, ship=False)

    def switch(self, fault, host="all", on=True):
        path = self.folder / f"{fault}-{host}"
        path.touch() if on else path.unlink()

    def stepping(self, job, workers=None, after=0, steps=3):
        """Wait until a generation later than `after`, of this size, has taken some steps."""

        def is_active(status):
            states = [worker.state for worker in status.workers]
            size = workers or max(len(states), 1)
            return status.generation > after and states == ["active"] * size

        first = self.cluster.until(job, is_active)
        return self.cluster.until(job, lambda s: is_active(s) and s.step >= first.step + steps)

    def rest(self, job):
        """Pause a job, which leaves a checkpoint of its last step."""
        self.client.pause(job)
        return self.cluster.until(job, lambda status: status.state == "paused")

    def events(self, job, kind):
        return [event for event in self.client.events(job) if event["type"] == kind]

    def host(self, name, state):
        def found():
            return next(
                (h for h in self.client.hosts() if (h.host, h.state) == (name, state)), None
            )

        return wait_until(found, what=f"{name} to be {state}")

    def assert_undisturbed(self, status, spec=None, **params):
        """Its newest checkpoint, and every step's metrics, are those of one undisturbed worker."""
        steps = int(Path(status.checkpoint).name.split("-")[1])
        assert steps == status.step
        params |= {"pace": 0, "switches": None}
        calm = self.cluster.completed(self.submit(steps, params, **(spec or {})))
        assert calm.generation == 1
        assert digest(status.checkpoint) == digest(calm.checkpoint)
        expected = {row["step"]: row["metrics"] for row in self.client.history(calm.job_id)}
        seen = {row["step"]: row["metrics"] for row in self.client.history(status.job_id)}
        assert seen.keys() >= expected.keys()
        assert all(metrics == expected[step] for step, metrics in seen.items() if step <= steps)
