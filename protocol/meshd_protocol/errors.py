"""Failures as they travel: a stable code and a message that names the cause."""

from enum import StrEnum


class ErrorCode(StrEnum):
    INVALID = "invalid"
    LIMIT = "limit"
    UNKNOWN_JOB = "unknown_job"
    UNKNOWN_MEMBER = "unknown_member"
    UNKNOWN_UPLOAD = "unknown_upload"
    NOT_FINAL = "not_final"
    RESULTS_LOST = "results_lost"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


class MeshdError(Exception):
    """A request was refused or could not be served. `code` says which way."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def invalid(message: str) -> MeshdError:
    return MeshdError(ErrorCode.INVALID, message)


def over_limit(message: str) -> MeshdError:
    return MeshdError(ErrorCode.LIMIT, message)
