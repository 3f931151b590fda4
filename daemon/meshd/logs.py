"""The daemon's log, on standard error. Values are escaped, so users' text cannot forge a line."""

import logging
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, FilteringBoundLogger

from meshd.effects import Log

Logger = FilteringBoundLogger


def make_logger(level: str, form: str) -> Logger:
    renderer = structlog.processors.JSONRenderer() if form == "json" else _line
    logger: Logger = structlog.wrap_logger(
        structlog.WriteLogger(sys.stderr),
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
    ).bind()
    return logger


def write(logger: Logger, entry: Log) -> None:
    getattr(logger, entry.level)(entry.event, **entry.fields)


def _line(_logger: Any, _method: str, fields: EventDict) -> str:
    head = f"{fields.pop('timestamp')} {fields.pop('level'):7} {fields.pop('event')}"
    trace = fields.pop("exception", "").splitlines()
    pairs = (f"{key}={_quoted(str(value))}" for key, value in fields.items() if value is not None)
    return "\n    ".join(
        [" ".join((head, *pairs)), *(line if line.isprintable() else repr(line) for line in trace)]
    )


def _quoted(text: str) -> str:
    return text if text and text.isprintable() and not set(text) & set(" ='\"") else repr(text)
