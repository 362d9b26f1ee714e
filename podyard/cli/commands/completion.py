from typing import Annotated, Literal

from cyclopts import Parameter

from podyard.cli import build_app


def command(
    shell: Annotated[Literal["bash", "zsh", "fish"], Parameter(help="Your shell.")], /
) -> None:
    """Print a script with which the shell completes commands and flags."""
    print(build_app().generate_completion(shell=shell))
