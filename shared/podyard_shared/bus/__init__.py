"""The bus: NATS for messages, and its JetStream for what is stored.

- A *stream* is a stored run of messages, and a *sequence* is a message's number in it (`streams`).
- Each control service has a *log*, a stream of *records*. A record holds the events of one turn, or
  a part of a large turn. A *renewal* is a record with no events (`eventlog`).
- A *snapshot* is a service's state as of one sequence. It is stored as chunks, and a *head* that
  lists them. The *floor* is the sequence below which no service needs a log (`statestore`).
- A *bundle* is a job's folder, packed (`bundle_store`).

`login` reads a URL and its credentials, `join_tokens` gets a new host its credentials,
`connection` connects, and `nats_internals` has all that is private to nats-py.
"""

from podyard_shared.bus.connection import (
    BUS_ERRORS,
    Unreachable,
    cancel,
    close,
    connect,
    describe,
    encode,
    flush,
    refusal_of,
    send,
)

__all__ = [
    "BUS_ERRORS",
    "Unreachable",
    "cancel",
    "close",
    "connect",
    "describe",
    "encode",
    "flush",
    "refusal_of",
    "send",
]
