"""The provisioner, as the shell runs it."""

import secrets
from functools import partial

from podyard_proto import subjects
from podyard_proto.provisioning import Demand
from podyard_provisioner.core import Provisioner
from podyard_provisioner.joining import Admission
from podyard_provisioner.metrics import metrics
from podyard_provisioner.order_runner import OrderRunner
from podyard_provisioner.state import State
from podyard_shared.shell.service import Service


def build(state: State | None = None, url: str = "") -> Service:
    """`url` is the one by which the service will connect."""
    core, runner = Provisioner(secrets.token_hex(4), state), OrderRunner(Admission(url))
    return Service(
        name="provisioner",
        core=core,
        follows=(),
        feeds={subjects.demand(): Demand},
        metrics=lambda: metrics(core.context),
        background=runner.run,
        carry_out=runner.accept,
        state=lambda: core.state,
        rebuild=partial(build, url=url),
    )
