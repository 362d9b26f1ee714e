"""Write the fixtures of the present format, once: `PYTHONPATH=tests python -m formats.record`.

A folder that exists is never written again, since users have data like it.
"""

import asyncio
import tempfile
from pathlib import Path

import msgspec
import numpy as np

from fault_simulation.cluster import Cluster
from fault_simulation.services import state_of
from podyard import backup
from podyard_executor.job.outcome_store import Outcomes
from podyard_executor.worker.checkpoints.writing import write_checkpoint
from podyard_executor.worker.state.arrays import Manifest, ProgramState, describe, to_arrays
from podyard_proto import records
from podyard_proto.hosts import Checkpoint, Exit, JobReport, WorkerReport
from podyard_proto.records import StateHead
from podyard_shared import bus
from podyard_shared.bus import statestore, streams
from podyard_shared.bus.eventlog import LogWriter
from podyard_shared.bus.statestore import StateSnapshot
from support import NatsServer

#: It stops at this many seconds, with some jobs ended, some running and some waiting.
_UNTIL_S = 20


async def record_cluster(folder):
    """Logs and snapshots, inside a backup."""
    cluster = Cluster(5, jobs=16)
    cluster.world.run(_UNTIL_S / 2)
    snapshots = {}
    for service, log in cluster.logs.items():
        core, cursors = log.replay(None)
        snapshots[service] = len(log.records), cursors, bus.encode(state_of(core))
    cluster.world.run(_UNTIL_S)
    with tempfile.TemporaryDirectory() as store, NatsServer(Path(store)) as server:
        client = await bus.connect(server.url, name="record")
        await streams.ensure_streams(client.jetstream())
        for service, log in cluster.logs.items():
            writer = LogWriter(client, service)
            for record in log.records:
                await writer.append(record.events, record.cursors, 0)
            sequence, cursors, data = snapshots[service]
            head = StateHead(records.FORMAT, 0, sequence, cursors)
            await statestore.save(client, StateSnapshot.of(service, head, data))
        await backup.back_up(client, folder / "cluster.backup")
        await bus.close(client)
    scheduler, layout, membership = (log.replay(None)[0] for log in cluster.logs.values())
    jobs = scheduler.state.jobs | scheduler.state.ended
    expected = {
        "jobs": {name: job.state for name, job in jobs.items()},
        "holders": {job: len(held.shares) for job, held in layout.ledger.state.jobs.items()},
        "generations": {name: job.number for name, job in membership.state.jobs.items()},
    }
    (folder / "cluster.json").write_bytes(msgspec.json.format(bus.encode(expected)) + b"\n")


def main():
    folder = Path(__file__).parent / f"format-{records.FORMAT}"
    folder.mkdir()
    asyncio.run(record_cluster(folder))
    tree = {
        "params": {"w": np.arange(6, dtype=np.float32).reshape(2, 3)},
        "opt_state": [np.int32(7)],
    }
    manifest = Manifest(describe(tree), {"partitions": 8})
    arrays = [np.asarray(array) for array in to_arrays(tree)]
    write_checkpoint(str(folder / "checkpoint"), ProgramState(7, manifest, arrays))
    # Orbax notes where it wrote, which is nobody else's business.
    note = folder / "checkpoint/commit_success.txt"
    note.write_text(note.read_text().replace(f"{folder.parents[2]}/", ""))
    worker, written = WorkerReport(2, step=7, exit=Exit("finished")), Checkpoint(7, 2, "/saved/7")
    Outcomes(folder / "outcomes").keep(JobReport("j-1", worker=worker, written=(written,)))


if __name__ == "__main__":
    main()
