from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter

from podyard.access.roster import Roster, Server
from podyard.cli.options import Http, Json
from podyard.cli.output import FAILED, export_line, note, print_json, print_table, say
from podyard_proto import subjects
from podyard_proto.access import Role
from podyard_proto.parsing import InvalidInput, parse_duration
from podyard_shared import bus
from podyard_shared.wording import counted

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
    role: Literal["user", "admin", "host", "sensor", "feed"],
    names: Annotated[list[str], Parameter(help="A sensor is named after its thermal zone.")],
    /,
    *,
    dir: Folder = _DEFAULT,
    reload: Reload = True,
    json: Json = False,
) -> int:
    """Make credentials, and have the running servers accept them."""
    folder = await _open_current(dir, reload)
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
    *names: str,
    pod: str | None = None,
    dir: Folder = _DEFAULT,
    reload: Reload = True,
    json: Json = False,
) -> int:
    """Withdraw credentials or tokens, and have the running servers drop their connections.

    Parameters
    ----------
    pod
        Withdraw this pod's tokens, and the keys of all hosts that joined with them.
    """
    if not (names or pod):
        raise InvalidInput("give the names to revoke, or --pod")
    folder = await _open_current(dir, reload)
    of_pod = [name for name, one in folder.read().principals.items() if pod and one.pod == pod]
    if pod and not of_pod:
        raise InvalidInput(f"the pod {pod[:80]!r} has no token, and no host that joined with one")
    roster = folder.revoke(list(dict.fromkeys([*names, *of_pod])))
    return await _apply(folder, roster, [], reload, json)


@command.command
async def token(
    pod: str,
    /,
    *,
    hosts: int = 1,
    valid_for: str = "1h",
    dir: Folder = _DEFAULT,
    json: Json = False,
) -> None:
    """Print a token with which a pod's hosts join: `podyard join TOKEN` on each.

    Parameters
    ----------
    pod
        A name for the machines that are joining. They become POD-0, POD-1 and so on.
    hosts
        How many may join with it.
    valid_for
        How long they have to do so, up to 30 days.
    """
    from podyard.access.syncing import make_token

    made = await make_token(_open(dir), pod, hosts, parse_duration(valid_for))
    if json:
        print_json({"token": made.text, "name": made.name, "expires_at": made.expires_at})
    else:
        note(f"{counted(hosts, 'host')} may join within {valid_for}, with `podyard join TOKEN`:")
        print(made.text)


@command.command
def serve(
    server_folder: Path,
    /,
    *,
    address: str | None = None,
    http: Http = "127.0.0.1:0",
    json: Json = False,
) -> int:
    """Run a NATS server's gatekeeper, which lets hosts join and puts changes in force there.

    Parameters
    ----------
    server_folder
        The folder that the server runs in, on this machine.
    address
        Where to reach the server from here, if not where its clients do.
    """
    from podyard.access import gatekeeper

    return gatekeeper.run(server_folder, Server.parse(address) if address else None, http)


@command.command(name="reload")
async def reload_(*, dir: Folder = _DEFAULT, json: Json = False) -> int:
    """Have the running servers read their configuration again, and check that it is current."""
    folder = _open(dir)
    return await _apply(folder, folder.refresh(), [], True, json, certificates=True)


@command.command(name="list")
async def list_(*, dir: Folder = _DEFAULT, json: Json = False) -> None:
    """Show who may connect."""
    folder = await _open_current(dir, _open(dir).read().revision > 0)
    roster = folder.read()
    listed = _listed(folder, roster, list(roster.principals))
    if json:
        print_json(listed)
    else:
        print_table(["name", "role", "credentials", "pod"], [list(one.values()) for one in listed])


def _open(path: Path) -> "AccessFolder":
    from podyard.access.folder import AccessFolder  # `podyard --help` need not load cryptography.

    return AccessFolder(path)


async def _open_current(path: Path, ask_the_cluster: bool) -> "AccessFolder":
    """The folder, once it has learnt who has joined and what other admins have changed."""
    from podyard.access.syncing import sync

    folder = _open(path)
    try:
        if ask_the_cluster:
            await sync(folder)
    except bus.Unreachable as error:
        if folder.read().revision:
            note(f"podyard: the list in {folder.path} may be out of date: {error}")
    return folder


def _listed(folder: "AccessFolder", roster: Roster, names: list[str]) -> list[dict[str, str]]:
    rows = []
    for name in names:
        principal = roster.principals[name]
        key = folder.credentials(principal.role, name)
        rows.append(
            {
                "name": name,
                "role": principal.role,
                "credentials": str(key) if key.exists() else "",
                "pod": principal.pod or "",
            }
        )
    return rows


async def _apply(
    folder: "AccessFolder",
    roster: Roster,
    added: list[str],
    reload: bool,
    json: bool,
    certificates: bool = False,
) -> int:
    from podyard.access.syncing import put_in_force

    behind = await put_in_force(folder, certificates=certificates) if reload else {}
    if json:
        print_json({"url": roster.url, "added": _listed(folder, roster, added), "behind": behind})
    elif reload and not behind:
        say("Every server holds to the new list" + ", and has its certificate" * certificates + ".")
    for server, cause in behind.items():
        note(f"podyard: the change is not in force on {server}: {cause}")
    if behind:
        note("The change is saved. `podyard access reload` finishes it, once that is mended.")
    return FAILED if behind else 0
