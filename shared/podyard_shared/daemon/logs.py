"""Structured logs: one JSON object a line, on standard error."""

import logging
import os
import sys

import msgspec

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "taskName"}


class _Json(logging.Formatter):
    """Formats a log record, with its `extra` fields, as one line of JSON."""

    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": round(record.created, 4),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
        }
        line |= {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return msgspec.json.encode(line, enc_hook=str).decode()


def configure(service: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json(service))
    level = os.environ.get("PODYARD_LOG_LEVEL", "info").upper()
    logging.basicConfig(level=logging.getLevelNamesMapping().get(level, "INFO"), handlers=[handler])
