"""The verbs that read and write JetStream for users, who may not touch it themselves.

They run beside the core and decide nothing about jobs. They are in the scheduler because it knows
who owns each job. A *bundle* is the archive of a job's code; *output* is what its workers print and
measure.
"""

from collections.abc import Callable
from functools import partial

from podyard_proto import limits
from podyard_proto.storage_verbs import Events, History, Logs, Upload
from podyard_scheduler.storage.events import read_events
from podyard_scheduler.storage.output import HostsOf, read_history, read_logs
from podyard_scheduler.storage.retention import BundleRetention
from podyard_scheduler.storage.uploads import Uploads
from podyard_shared.shell.service import Handler


def handlers(
    owner_of: Callable[[str], str | None], hosts_of: HostsOf, retention: BundleRetention
) -> dict[str, Handler]:
    """`owner_of` gives the user of a job, or `None` for one that the scheduler does not know."""
    return {
        "upload": Handler(Upload, Uploads(retention.touch).receive, max_bytes=limits.MESSAGE_BYTES),
        "logs": Handler(Logs, partial(read_logs, hosts_of)),
        "history": Handler(History, partial(read_history, hosts_of)),
        "events": Handler(Events, partial(read_events, owner_of)),
    }
