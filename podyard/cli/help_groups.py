"""The headings under which `podyard --help` lists the commands."""

from cyclopts import Group

#: Headings and their commands, in the order in which they are shown.
TASKS = {
    "Run jobs": ("run", "submit", "rerun", "check"),
    "Follow jobs": ("jobs", "status", "logs", "wait", "events", "top", "web"),
    "Get results": ("compare", "fetch"),
    "Steer jobs": ("cancel", "pause", "resume", "scale"),
    "Look inside a job": ("stacks", "profile", "exec", "partitions"),
    "See the cluster": ("hosts", "pods", "queue", "map", "usage", "doctor"),
    "Start a cluster": ("up", "down", "control", "join", "serve", "executor", "access"),
    "Maintain a cluster": ("cordon", "drain", "undrain", "backup", "restore", "simulate"),
}

#: For the commands that no task lists, and for `--help` and `--version`.
OTHER = Group("Other", sort_key=len(TASKS))
_GROUPS = [Group(title, sort_key=at) for at, title in enumerate(TASKS)]


def place_of(command: str) -> tuple[Group, int]:
    """A command's group, and its position there."""
    for group, commands in zip(_GROUPS, TASKS.values(), strict=True):
        if command in commands:
            return group, commands.index(command)
    return OTHER, 0
