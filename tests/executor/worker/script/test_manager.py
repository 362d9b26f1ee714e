"""One contract for Orbax's manager and Podyard's, wherever the step comes back from."""

import os
import socket
import threading
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import podyard
from podyard_executor.common import snapshot_slots
from podyard_executor.common.protocol import Attached, Context, Launch, Stop, WriteStep
from podyard_executor.worker.reporting.channel import Channel
from podyard_executor.worker.script import commit_fence, executor_link, manager, writing
from podyard_proto.hosts import Cut, Generation, Member, Peer, Source
from podyard_proto.inventory import Share
from podyard_proto.job import JobSpec

PEER = Peer("a", "127.0.0.1", 0)


class Job:
    """One host's side of a job whose script is this process."""

    def __init__(self, folder, monkeypatch):
        self.slots = [snapshot_slots.Slot.create() for _ in range(snapshot_slots.SLOTS)]
        fds = tuple(slot.fd for slot in self.slots)
        spec = JobSpec(command=("python",))
        self.context = Context("j", spec, "a", "token", fds, str(folder / "job" / "executables"))
        self.number, self.links, self._patch = 0, [], monkeypatch.setattr
        self.start()

    @property
    def source(self):
        parts = [part for slot in self.slots if (part := slot.part)]
        newest = max(parts, key=lambda part: (part.generation, part.step), default=None)
        return newest and Source(newest.step, cut=Cut(newest.generation, ((PEER,),)))

    def start(self):
        """Begin the next generation."""
        self.number += 1
        generation = Generation(
            self.number, (Member(Share("a", (0,)), PEER),), 0, source=self.source
        )
        ours, theirs = socket.socketpair()
        threading.Thread(target=lambda: theirs.makefile("rb").read(), daemon=True).start()
        attached = Attached(self.context, Launch(generation, 0, {}, (), 0))
        self.link = executor_link.Link(Channel(ours), attached, 0)
        self.link.orders.stop_only_by_vote()
        self.links.append((self.link, ours))
        self._patch(executor_link, "_link", self.link)
        self._patch(executor_link, "_has_tried", True)
        self._patch(manager, "_shared", None)
        self._patch(manager.signal, "signal", lambda *_: None)

    def stop_at(self, save, *, store=False):
        self.link.orders.obey(Stop(store))
        with pytest.raises(SystemExit):
            save()
        self.start()

    def close(self):
        for found, connection in self.links:
            found.steps.close()
            connection.shutdown(socket.SHUT_RDWR)
        for slot in self.slots:
            os.close(slot.fd)


@pytest.fixture
def job(tmp_path, monkeypatch):
    job = Job(tmp_path, monkeypatch)
    yield job
    job.close()


class Pair(NamedTuple):
    left: object
    right: object


def sharding(*axes):
    return NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec(*axes))


def make_state():
    weights = jax.device_put(jnp.arange(48.0).reshape(24, 2), sharding("x"))
    return {
        "weights": weights,
        "optimizer": (optax.EmptyState(), Pair(jnp.ones(3, jnp.bfloat16), None)),
        "key": jax.random.key(3),
        "host": [np.arange(3, dtype=np.int64), np.arange(20_000.0)],
        "epoch": 7,
        "rate": 0.5,
        "by_number": {2: jnp.int32(2)},
        "empty": {},
    }


def abstract(tree, **changes):
    def shape_of(x):
        is_changed = isinstance(x, jax.Array) and x.ndim == 2
        named = {"shape": x.shape, "dtype": x.dtype} | changes if is_changed else {}
        return jax.ShapeDtypeStruct(**named) if is_changed else x

    return jax.tree.map(shape_of, tree)


A = ocp.args
AS_NUMPY = {"weights": ocp.RestoreArgs(restore_type=np.ndarray)}
#: The first lot must need no storage.
FROM_MEMORY = {
    "like": lambda: A.StandardRestore(make_state()),
    "no tree": A.StandardRestore,
    "saved sharding": lambda: A.StandardRestore(abstract(make_state())),
    "cast and resharded": lambda: A.StandardRestore(
        abstract(make_state(), dtype=jnp.float16, sharding=sharding())
    ),
}


def described(tree):
    def describe(leaf):
        if not isinstance(leaf, jax.Array):
            return type(leaf), str(getattr(leaf, "dtype", "")), np.asarray(leaf).tolist()
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        values = np.asarray(jax.random.key_data(leaf) if is_key else leaf).tolist()
        return "jax", str(leaf.dtype), values, leaf.sharding.shard_shape(leaf.shape)

    return [describe(leaf) for leaf in jax.tree.leaves(tree)], jax.tree.structure(tree)


def rarely():
    return ocp.CheckpointManagerOptions(should_save_fn=lambda step, _: step % 100 == 0)


def saved_by_both(job, folder, save, **options):
    """Orbax's manager with step 5 in storage, and Podyard's with it only in a snapshot."""
    with ocp.CheckpointManager(folder / "plain", **options) as plain:
        save(plain)
    first = podyard.CheckpointManager(folder / "ours", options=rarely(), **options)
    job.stop_at(lambda: save(first))
    ours = podyard.CheckpointManager(folder / "ours", options=rarely(), **options)
    assert (ours.latest_step(), ours.all_steps()) == (5, [])
    return ocp.CheckpointManager(folder / "plain", **options), ours


def test_a_snapshot_restores_as_orbax_would(job, tmp_path):
    plain, ours = saved_by_both(
        job, tmp_path, lambda m: m.save(5, args=A.StandardSave(make_state()))
    )
    for name, args in FROM_MEMORY.items():
        expected = described(plain.restore(5, args=args()))
        assert described(ours.restore(None, args=args())) == expected, name
    assert ours.all_steps() == []

    writing.write_step(WriteStep(job.context, 5, job.source.cut))
    written = ocp.CheckpointManager(tmp_path / "ours")
    for name in ("like", "cast and resharded"):
        expected = described(plain.restore(5, args=FROM_MEMORY[name]()))
        assert described(written.restore(None, args=FROM_MEMORY[name]())) == expected, name


def test_items_and_the_older_way_to_give_them_restore_as_orbax_would(job, tmp_path):
    handlers = {"state": ocp.PyTreeCheckpointHandler(), "notes": ocp.JsonCheckpointHandler()}
    items = {"state": make_state(), "notes": {"seen": [1, 2]}}
    managers = saved_by_both(job, tmp_path, lambda m: m.save(5, items), item_handlers=handlers)
    partial = A.PyTreeRestore({"weights": 0}, AS_NUMPY, partial_restore=True)
    for ask in (
        lambda m: m.restore(5, args=A.Composite(state=partial, notes=A.JsonRestore())),
        lambda m: m.restore(5, items),
        lambda m: m.restore(5),
    ):
        expected, found = (described(dict(ask(each).items())) for each in managers)
        assert found == expected
    assert managers[1].all_steps() == []


@pytest.mark.slow
def test_what_a_snapshot_cannot_answer_is_left_to_orbax(job, tmp_path):
    managers = saved_by_both(job, tmp_path, lambda m: m.save(5, args=A.StandardSave(make_state())))
    padded = abstract(make_state(), shape=(24, 3), sharding=sharding())
    expected, found = (m.restore(5, args=A.StandardRestore(padded, strict=False)) for m in managers)
    assert described(found) == described(expected)
    for each in managers:
        with pytest.raises(ValueError, match="shape"):
            each.restore(5, args=A.StandardRestore(padded))


@pytest.mark.parametrize(
    "options",
    [
        {"save_interval_steps": 3, "max_to_keep": 1, "keep_period": 6, "step_prefix": "at"},
        {"save_interval_steps": 4, "max_to_keep": 2, "best_fn": lambda m: m["score"]},
    ],
    ids=["retention", "best"],
)
def test_the_options_keep_their_meaning(job, tmp_path, options):
    def outcome(kind, folder):
        with kind(folder, options=ocp.CheckpointManagerOptions(**options)) as each:
            answers = []
            for step in range(1, 11):
                args, metrics = A.JsonSave({"step": step}), {"score": -abs(step - 3)}
                answers += [each.should_save(step), each.save(step, args=args, metrics=metrics)]
            each.wait_until_finished()
            steps = each.all_steps(), each.latest_step(), each.best_step()
        return answers, steps, sorted(path.name for path in folder.glob("[!.]*"))

    expected = outcome(ocp.CheckpointManager, tmp_path / "plain")
    assert outcome(podyard.CheckpointManager, tmp_path / "ours") == expected


def test_a_stop_goes_to_storage_if_it_must_or_if_no_snapshot_can_hold_it(job, tmp_path):
    first = podyard.CheckpointManager(tmp_path / "steps", options=rarely())
    job.stop_at(lambda: first.save(5, args=A.Composite(n=A.JsonSave({"n": 5}))), store=True)
    second, warnings = podyard.CheckpointManager(tmp_path / "steps", options=rarely()), job.link
    job.stop_at(lambda: second.save(6, args=A.Composite(n=A.ArraySave(np.arange(3)))))
    assert "ArrayCheckpointHandler" in warnings.steps.warnings["snapshots"]
    assert ocp.CheckpointManager(tmp_path / "steps").all_steps() == [5, 6]


def test_a_snapshot_serves_only_its_own_folder_and_is_dropped_if_the_script_goes_back(
    job, tmp_path
):
    first = podyard.CheckpointManager(tmp_path / "one", options=rarely())
    job.stop_at(lambda: first.save(50, args=A.JsonSave({"from": "one"})))
    other = podyard.CheckpointManager(tmp_path / "other", options=rarely())
    assert other.latest_step() is None
    job.stop_at(lambda: other.save(3, args=A.JsonSave({"from": "other"})))
    assert [slot.step for slot in job.slots if slot.header()] == [3]
    assert podyard.CheckpointManager(tmp_path / "other").restore(None) == {"from": "other"}


@pytest.mark.parametrize("is_async", [True, False])
def test_a_writer_that_is_replaced_as_it_begins_a_step_leaves_its_successors(
    job, tmp_path, monkeypatch, is_async
):
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=is_async)
    stale, check = podyard.CheckpointManager(tmp_path, options=options), commit_fence.Fence.check

    def pass_and_freeze(fence):
        monkeypatch.setattr(commit_fence.Fence, "check", check)
        check(fence)
        job.start()
        with podyard.CheckpointManager(tmp_path, options=options) as successor:
            successor.save(5, args=A.JsonSave({"by": "successor"}))

    monkeypatch.setattr(commit_fence.Fence, "check", pass_and_freeze)
    monkeypatch.setattr(commit_fence.os, "_exit", lambda code: pytest.fail("it got to commit"))
    with pytest.raises(ValueError, match="already exists"):
        stale.save(5, args=A.JsonSave({"by": "stale"}))
    assert ocp.CheckpointManager(tmp_path).restore(5) == {"by": "successor"}


def test_what_was_in_a_steps_way_before_its_write_is_replaced(job, tmp_path):
    with podyard.CheckpointManager(tmp_path) as ours:
        (tmp_path / "5" / "left-over").mkdir(parents=True)
        ours.save(5, args=A.JsonSave({"step": 5}))
    assert ocp.CheckpointManager(tmp_path).restore(5) == {"step": 5}
    assert not (tmp_path / "5" / "left-over").exists()


def test_outside_a_job_it_is_orbaxs_manager(tmp_path):
    podyard.report(1, loss=0.5)
    with podyard.CheckpointManager(tmp_path, options=rarely()) as outside:
        saved = [outside.save(step, args=A.JsonSave({})) for step in (99, 100, 101)]
    assert isinstance(outside, ocp.CheckpointManager)
    assert (saved, os.listdir(tmp_path)) == ([False, True, False], ["100"])


@pytest.mark.parametrize(
    ("step", "value", "words"),
    [(1.5, 0, "whole number"), (1, np.ones(2), "one number"), (1, "0.5", "must be a number")],
)
def test_a_bad_report_is_refused(job, step, value, words):
    with pytest.raises(podyard.InvalidInput, match=words):
        podyard.report(step, loss=value)
