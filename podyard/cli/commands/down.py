from podyard.cli.options import Dir, Json
from podyard.cli.output import print_json, say
from podyard.local.cluster import LocalCluster
from podyard.local.processes import DRAIN_S
from podyard_proto.parsing import format_duration, parse_duration


def command(*, dir: Dir = None, grace: str = format_duration(DRAIN_S), json: Json = False) -> None:
    """Stop a local cluster. Its jobs carry on when it is brought up again.

    Parameters
    ----------
    grace
        How long running jobs have to save their state.
    """
    cluster = LocalCluster(dir)
    stopped = cluster.down(parse_duration(grace))
    if json:
        print_json({"stopped": stopped})
    elif stopped:
        say(f"Stopped the cluster in {cluster.folder.path}")
    else:
        say(f"No cluster is running in {cluster.folder.path}")
