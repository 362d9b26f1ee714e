"""The services' events in a few words. Most events are steps of a protocol, and get none."""

import shlex
from typing import Any

from podyard_shared.wording import counted

Event = dict[str, Any]


def headline(event: Event) -> str:
    """One line about an event; empty for one that a user need not hear of."""
    if not (text := _text(event)):
        return ""
    subject = event.get("job_id") or event.get("host") or event.get("info", {}).get("name")
    reason = str(event.get("reason") or "").partition("\n")[0]
    if event["type"] == "GenerationStarted":
        reason = ""  # The event before it has said why.
    return f"{subject} {text}" + (f": {reason}" if reason else "")


def is_trouble(event: Event) -> bool:
    cause = event["cause"] if event["type"] == "GenerationEnded" else "stopped"
    ended_badly = cause not in ("stopped", "finished")
    return ended_badly or event.get("state") in ("failed", "lost", "quarantined")


def _text(event: Event) -> str:
    match event:
        case {"type": "Submitted", "user": user}:
            return f"submitted by {user}"
        case {"type": "StateChanged", "state": "completed" | "failed" as state}:
            return str(state)
        case {"type": "StateChanged" | "HostChanged", "state": state}:
            return f"is {state}"
        case {"type": "Allocated", "cause": "moved" | "preempted" as cause}:
            return "moves" if cause == "moved" else "gives up hosts"
        case {"type": "Executed", "user": user, "rank": rank, "command": command}:
            return f"runs for {user} beside rank {rank}: " + shlex.join(command).partition("\n")[0]
        case {"type": "HostJoined"}:
            return "joined"
        case {"type": "GenerationStarted", "generation": generation}:
            source, size = generation.get("source"), counted(len(generation["members"]), "worker")
            text = f"starts generation {generation['number']} on {size}"
            return text + (f", from step {source['step']}" if source else "")
        case {"type": "GenerationEnded", "cause": cause} if cause != "finished":
            return "ends a generation" if cause == "stopped" else "was interrupted"
        case {"type": "CheckpointCommitted", "checkpoint": {"step": step}}:
            return f"saved a checkpoint of step {step}"
        case {"type": "SourceDiscarded", "step": step}:
            return f"cannot go on from step {step}"
        case {"type": "ResizeRequested", "workers": workers}:
            return f"asks for {counted(workers, 'worker')}"
        case {"type": "HostAvoided", "host": host}:
            return f"avoids {host}"
        case {"type": "Warned", "text": text} if text:
            return "warning: " + str(text).partition("\n")[0]
    return ""
