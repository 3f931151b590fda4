"""The daemon's log, to journald or standard error. Users' text is escaped, so it cannot forge a line."""

import logging
import re
import sys
from collections.abc import Mapping
from typing import Any

import structlog
from structlog import processors
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from meshd.base import systemd
from meshd.base.effects import Log

Logger = FilteringBoundLogger

# Settings hold passwords as secrets. This catches one in a URL, as a library's error may quote it.
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]{1,512}@")


def make_logger(level: str, form: str, journal: systemd.JournaldWriter | None = None) -> Logger:
    if journal is None and form != "json" and systemd.stderr_is_journald():
        journal = systemd.JournaldWriter()
    steps: list[Processor] = [processors.add_log_level, processors.format_exc_info, _redact_logins]
    render: Processor = processors.JSONRenderer() if form == "json" else _render_line
    steps += [_journald_processor(journal)] if journal else [processors.TimeStamper(fmt="iso"), render]
    filtering = structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()])
    logger: Logger = structlog.wrap_logger(structlog.WriteLogger(sys.stderr), steps, filtering).bind()
    return logger


def write(logger: Logger, entry: Log) -> None:
    getattr(logger, entry.level)(entry.event, **entry.fields)


def _redact_logins(_logger: Any, _method: str, fields: EventDict) -> EventDict:
    texts = {key: _LOGIN_IN_URL.sub("", value) for key, value in fields.items() if isinstance(value, str)}
    return {**fields, **texts}


def _journald_processor(journal: systemd.JournaldWriter) -> Processor:
    def send(_logger: Any, _method: str, fields: EventDict) -> str:
        level = fields.pop("level")
        values = {key: _escaped(text) for key, text in _texts(fields).items()}
        journal.write(level, _render_message(fields), values)
        raise structlog.DropEvent

    return send


def _render_line(_logger: Any, _method: str, fields: EventDict) -> str:
    return f"{fields.pop('timestamp')} {fields.pop('level'):7} {_render_message(fields)}"


def _texts(fields: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(value) for key, value in fields.items() if value is not None and key != "exception"}


def _render_message(fields: Mapping[str, Any]) -> str:
    pairs = (f"{key}={_quoted(text)}" for key, text in _texts(fields).items() if key != "event")
    trace = fields.get("exception", "").splitlines()
    return "\n    ".join([" ".join((_escaped(fields["event"]), *pairs)), *map(_escaped, trace)])


def _escaped(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _quoted(text: str) -> str:
    return text if text and text.isprintable() and not set(text) & set(" ='\"") else repr(text)
