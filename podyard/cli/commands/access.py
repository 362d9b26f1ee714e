from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter

from podyard.access.roles import Role
from podyard.access.roster import Roster, Server
from podyard.cli.options import Json
from podyard.cli.output import FAILED, export_line, note, print_json, print_table, say
from podyard_proto import subjects

if TYPE_CHECKING:
    from podyard.access.folder import AccessFolder

command = App(help="Make a cluster's NATS configuration and credentials, and say who may connect.")

Folder = Annotated[
    Path,
    Parameter(env_var="PODYARD_ACCESS_DIR", help="The folder that holds the cluster's keys."),
]
Names = Annotated[Sequence[str], Parameter(consume_multiple=True, show_default=False)]
Reload = Annotated[bool, Parameter(help="With --no-reload, leave the running servers alone.")]
_DEFAULT = Path("podyard-access")


@command.command
def init(
    *,
    dir: Folder = _DEFAULT,
    servers: Names = (),
    listen: str | None = None,
    users: Names = (),
    hosts: Names = (),
    json: Json = False,
) -> None:
    """Write the servers' configuration, and credentials for the services and for `admin`.

    Given again, it keeps every key, adds who is missing and renews the servers' certificates.
    Running servers take that up at `podyard access reload`.

    Parameters
    ----------
    servers
        Each NATS server, as clients reach it: one, or three for a replicated cluster.
        By default 127.0.0.1:4222.
    listen
        The address to listen on, where that is not the server's own.
    users
        Users to add.
    hosts
        Hosts to add, by the name that their executor will have.
    """
    folder = _open(dir)
    wanted: list[tuple[Role, str]] = [("user", name) for name in users]
    wanted += [("host", name) for name in hosts]
    if listen not in (None, "0.0.0.0", "::"):
        listen = Server.parse(str(listen)).host
    is_renewal = folder.server(0).exists()
    roster = folder.init([Server.parse(server) for server in servers], listen, wanted)
    homes = [folder.server(number) for number in range(len(roster.servers))]
    if is_renewal:
        note(
            "The certificates are renewed here, but a running server keeps its old one. Copy each "
            "server's folder to its machine, if that is another, then run `podyard access reload`."
        )
    if json:
        listed = _listed(folder, roster, list(roster.principals))
        print_json({"url": roster.url, "servers": homes, "principals": listed})
        return
    for server, home in zip(roster.servers, homes, strict=True):
        say(f"On {server.host}:\n  cd {home} && nats-server -c nats.conf")
    say(f"The services' credentials are in {folder.path / 'services'}. To connect as admin:")
    say(f"  {export_line('PODYARD_URL', roster.url)}")
    say(f"  {export_line('PODYARD_CREDS', folder.credentials('admin', subjects.ADMIN))}")


@command.command
async def add(
    role: Literal["user", "admin", "host", "sensor"],
    names: Annotated[list[str], Parameter(help="A sensor is named after its thermal zone.")],
    /,
    *,
    dir: Folder = _DEFAULT,
    reload: Reload = True,
    json: Json = False,
) -> int:
    """Make credentials, and have the running servers accept them."""
    folder = _open(dir)
    roster = folder.add(role, names)
    if not json:
        for name in names:
            say(f"Give {name} the folder {folder.credentials(role, name).parent}")
        key = folder.credentials(role, names[0]) if len(names) == 1 else "FOLDER/NAME.nk"
        say(f"To connect:\n  {export_line('PODYARD_URL', roster.url)}")
        say(f"  {export_line('PODYARD_CREDS', key)}")
    return await _apply(folder, roster, names, reload, json)


@command.command
async def revoke(
    names: list[str], /, *, dir: Folder = _DEFAULT, reload: Reload = True, json: Json = False
) -> int:
    """Withdraw credentials, and have the running servers drop their connections."""
    folder = _open(dir)
    roster = folder.revoke(names)
    return await _apply(folder, roster, [], reload, json)


@command.command(name="reload")
async def reload_(*, dir: Folder = _DEFAULT, json: Json = False) -> int:
    """Have the running servers read their configuration again, and check that it is current."""
    folder = _open(dir)
    return await _apply(folder, folder.read(), [], True, json, certificates=True)


@command.command(name="list")
def list_(*, dir: Folder = _DEFAULT, json: Json = False) -> None:
    """Show who may connect."""
    folder = _open(dir)
    roster = folder.read()
    listed = _listed(folder, roster, list(roster.principals))
    if json:
        print_json(listed)
    else:
        print_table(["name", "role", "credentials"], [list(one.values()) for one in listed])


def _open(path: Path) -> "AccessFolder":
    from podyard.access.folder import AccessFolder  # `podyard --help` need not load cryptography.

    return AccessFolder(path)


def _listed(folder: "AccessFolder", roster: Roster, names: list[str]) -> list[dict[str, str]]:
    roles = {name: roster.principals[name].role for name in names}
    return [
        {"name": name, "role": role, "credentials": str(folder.credentials(role, name))}
        for name, role in roles.items()
    ]


async def _apply(
    folder: "AccessFolder",
    roster: Roster,
    added: list[str],
    reload: bool,
    json: bool,
    certificates: bool = False,
) -> int:
    from podyard.access.reload import reload_servers

    behind = await reload_servers(folder, roster, certificates=certificates) if reload else {}
    if json:
        print_json({"url": roster.url, "added": _listed(folder, roster, added), "behind": behind})
    elif reload and not behind:
        say("Every server holds to the new list" + ", and has its certificate" * certificates + ".")
    for server, cause in behind.items():
        note(f"podyard: the change is not in force on {server}: {cause}")
    if behind:
        note(
            "The change is saved. A server takes it up as it starts, or at `podyard access reload`."
        )
    return FAILED if behind else 0
