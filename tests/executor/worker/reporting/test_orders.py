import os
import sys

import pytest

from podyard_executor.common.protocol import Stop, WorkerEnded
from podyard_executor.worker.reporting.orders import OrderListener
from support.solo import Inbox


@pytest.fixture(autouse=True)
def _exit_raises(monkeypatch):
    monkeypatch.setattr(os, "_exit", sys.exit)


def test_a_worker_that_has_not_committed_stops_at_once():
    inbox = Inbox()
    with pytest.raises(SystemExit, match="0"):
        OrderListener(inbox, unpin=None).obey(Stop())
    assert [ended.exit.kind for ended in inbox.of(WorkerEnded)] == ["stopped"]


def test_a_worker_that_has_committed_only_votes_to_stop():
    inbox = Inbox()
    orders = OrderListener(inbox, unpin=None)
    orders.stop_only_by_vote()
    assert not orders.stop_requested
    orders.obey(Stop())
    assert orders.stop_requested and inbox.messages == []
