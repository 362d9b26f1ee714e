"""The verbs that read and write JetStream for users, who may not touch it themselves.

They run beside the core and decide nothing about jobs. They are in the scheduler because it knows
who owns each job. A *bundle* is the archive of a job's code; *output* is what its workers print and
measure; the *archive* has the jobs that have ended. The *catalog* searches jobs, and a *curve* is
a thinned history. A *ticket* lets a user read a folder of a job through a host, and `debug_relay`
asks hosts about a running job.
"""

from functools import partial

from podyard_proto import limits
from podyard_proto.feed import Ended
from podyard_proto.job_verbs import Jobs
from podyard_proto.storage_verbs import Events, History, Logs, Tail, Upload
from podyard_scheduler.storage.archive import Archive
from podyard_scheduler.storage.bundle_retention import BundleRetention
from podyard_scheduler.storage.ended_feed import read_ended
from podyard_scheduler.storage.events import read_events
from podyard_scheduler.storage.logs_and_history import read_history, read_logs, read_tail
from podyard_scheduler.storage.uploads import Uploads
from podyard_shared.shell.service import Handler


def handlers(archive: Archive, retention: BundleRetention) -> dict[str, Handler]:
    return {
        "upload": Handler(Upload, Uploads(retention.touch).receive, max_bytes=limits.MESSAGE_BYTES),
        "logs": Handler(Logs, partial(read_logs, archive)),
        "tail": Handler(Tail, partial(read_tail, archive)),
        "history": Handler(History, partial(read_history, archive)),
        "events": Handler(Events, partial(read_events, archive)),
        "ended": Handler(Ended, read_ended),
        "jobs": Handler(Jobs, archive.list_jobs),
    }
