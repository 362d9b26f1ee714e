"""Where a generation finds its state, and what it says when it cannot."""

import os

import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import podyard
from podyard_executor.common.snapshot_slots import HEADER_BYTES, holding
from podyard_executor.worker.exit_reasons import WorkerFault
from podyard_proto.hosts import Cut, Source
from podyard_proto.job import Checkpointing
from support.solo import PEER, Solo


def stopped_at(step, job):
    job.snapshotter.ensure(job.run(step).loop.state)
    return job


def damage(job, step):
    slot = job.slots[holding(job.slots, step)]
    os.pwrite(slot.fd, b"rot!", HEADER_BYTES)


@pytest.fixture
def job(small_train, tmp_path):
    return stopped_at(2, Solo(small_train(), tmp_path, steps=8))


@pytest.fixture
def sharded_job(tmp_path):
    program = podyard.Step(
        init=lambda key: jnp.arange(8.0),
        step=lambda state, batch, key: (state + batch.sum(), {}),
        data=np.ones(32, np.float32),
        batch_size=4,
        sharding=lambda shapes, mesh: P("data"),
    )
    return Solo(program, tmp_path, steps=8, devices=4)


def test_this_hosts_snapshot_comes_first_and_later_ones_are_dropped(job, capsys):
    bits = job.bits
    job.snapshotter._next_at = float("inf")  # No snapshot is taken unless it is asked for.
    stopped_at(4, job).launch(source=Source(2, (PEER,), checkpoint=str(job.folder / "none")))
    assert (job.state.step, job.bits) == (2, bits)
    assert max(slot.step for slot in job.slots) == 2
    assert "restored step 2 from this host's snapshot" in capsys.readouterr().err


def test_a_damaged_peer_is_passed_over_for_the_next(
    job, small_train, serve_slots, tmp_path, capsys
):
    other = stopped_at(2, Solo(small_train(), tmp_path, steps=8))
    damage(other, 2)
    peers = serve_slots(other.context, "bad"), serve_slots(job.context, "good")
    newcomer = Solo(small_train(), tmp_path, steps=8).launch(source=Source(2, peers))
    assert (newcomer.state.step, newcomer.bits) == (2, job.bits)
    assert holding(newcomer.slots, 2) is not None
    log = capsys.readouterr().err
    assert "what bad sent fails its checksum" in log and "step 2 from good's snapshot" in log


def test_the_checkpoint_stands_in_for_a_damaged_snapshot(job, capsys):
    bits, path = job.bits, str(job.save())
    damage(job, 2)
    job.launch(source=Source(2, (PEER,), checkpoint=path))
    assert (job.state.step, job.bits) == (2, bits)
    assert "restored step 2 from the checkpoint" in capsys.readouterr().err
    assert job.slots[holding(job.slots, 2)].body(), "peers can now fetch it from here"


def test_with_nothing_readable_the_fault_names_each_cause(job):
    damage(job, 2)
    with pytest.raises(WorkerFault) as raised:
        job.launch(source=Source(2, (PEER,)))
    assert (raised.value.kind, str(raised.value)) == (
        "unreadable",
        "the snapshot of step 2 fails its checksum; no snapshot of step 2 is left",
    )


def test_a_missing_first_checkpoint_is_fatal(small_train, tmp_path):
    origin = Checkpointing(resume_from=str(tmp_path / "none"))
    with pytest.raises(WorkerFault, match="there is no checkpoint at") as raised:
        Solo(small_train(), tmp_path, steps=8, checkpoint=origin)
    assert raised.value.kind == "fatal"


def test_a_state_of_another_shape_is_refused(job, small_train, tmp_path):
    changed = Solo(small_train(width=3), tmp_path, steps=8)
    with pytest.raises(podyard.InvalidInput, match="has changed its shape since the job began"):
        changed.launch(source=Source(2, checkpoint=str(job.save())))


def test_a_sharded_state_is_read_at_another_size_from_its_snapshot_or_its_checkpoint(
    sharded_job, capsys
):
    job = stopped_at(2, sharded_job)
    bits, path, cut = job.bits, str(job.save()), Cut(1, ((PEER,),))
    assert job.launch(2, Source(2, cut=cut)).bits == bits
    assert "restored step 2 from this host's snapshot" in capsys.readouterr().err

    damage(job, 2)
    assert job.launch(1, Source(2, cut=cut, checkpoint=path)).bits == bits
    assert "restored step 2 from the checkpoint" in capsys.readouterr().err
    with pytest.raises(WorkerFault, match="cannot be read on solo; no snapshot of step 2 is left"):
        job.launch(1, Source(2, cut=cut))
