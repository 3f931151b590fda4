"""The daemon's log: journald under systemd, else standard error.

Values are escaped, so users' text cannot forge a line or a field, or act on a terminal.
"""

import logging
import re
import sys
from collections.abc import Mapping
from typing import Any

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from meshd.base import systemd
from meshd.base.effects import Log

Logger = FilteringBoundLogger

# Settings hold passwords as secrets. This catches one in a URL, as a library's error may quote it.
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]{1,512}@")


def make_logger(level: str, form: str, journal: systemd.JournaldWriter | None = None) -> Logger:
    if journal is None and form != "json" and systemd.stderr_is_journald():
        journal = systemd.JournaldWriter()
    render: Processor = structlog.processors.JSONRenderer() if form == "json" else _render_line
    logger: Logger = structlog.wrap_logger(
        structlog.WriteLogger(sys.stderr),
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.format_exc_info,
            _redact_logins,
            *(
                [_journald_processor(journal)]
                if journal
                else [structlog.processors.TimeStamper(fmt="iso"), render]
            ),
        ],
    ).bind()
    return logger


def write(logger: Logger, entry: Log) -> None:
    getattr(logger, entry.level)(entry.event, **entry.fields)


def _redact_logins(_logger: Any, _method: str, fields: EventDict) -> EventDict:
    return {
        key: _LOGIN_IN_URL.sub("", value) if isinstance(value, str) else value
        for key, value in fields.items()
    }


def _journald_processor(journal: systemd.JournaldWriter) -> Processor:
    def send(_logger: Any, _method: str, fields: EventDict) -> str:
        level = fields.pop("level")
        values = {
            key: _escaped(str(value))
            for key, value in fields.items()
            if value is not None and key != "exception"
        }
        journal.write(level, _render_message(fields), values)
        raise structlog.DropEvent

    return send


def _render_line(_logger: Any, _method: str, fields: EventDict) -> str:
    return f"{fields.pop('timestamp')} {fields.pop('level'):7} {_render_message(fields)}"


def _render_message(fields: Mapping[str, Any]) -> str:
    pairs = (
        f"{key}={_quoted(str(value))}"
        for key, value in fields.items()
        if value is not None and key not in ("event", "exception")
    )
    trace = fields.get("exception", "").splitlines()
    return "\n    ".join([" ".join((_escaped(fields["event"]), *pairs)), *map(_escaped, trace)])


def _escaped(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _quoted(text: str) -> str:
    return text if text and text.isprintable() and not set(text) & set(" ='\"") else repr(text)
