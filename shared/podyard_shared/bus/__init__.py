"""The bus."""

from podyard_shared.bus.connection import (
    BUS_ERRORS,
    Unreachable,
    cancel,
    close,
    connect,
    describe,
    encode,
    flush,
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
    "send",
]
