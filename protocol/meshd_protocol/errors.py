"""Errors on the wire: a stable code, and a message that names the cause."""

from enum import StrEnum


class ErrorCode(StrEnum):
    INVALID = "invalid"
    LIMIT = "limit"
    FORBIDDEN = "forbidden"
    NO_LOGINS = "no_logins"
    UNKNOWN_JOB = "unknown_job"
    UNKNOWN_USER = "unknown_user"
    UNKNOWN_MEMBER = "unknown_member"
    UNKNOWN_UPLOAD = "unknown_upload"
    CLOSED = "closed"
    NOT_FINAL = "not_final"
    RESULTS_LOST = "results_lost"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


ERROR_DESCRIPTIONS = {
    ErrorCode.INVALID: "The request or document is wrong. The message names the field.",
    ErrorCode.LIMIT: "It is over a limit or a quota.",
    ErrorCode.UNKNOWN_JOB: "There is no job with that id, or it was forgotten.",
    ErrorCode.FORBIDDEN: "The caller may not make this request.",
    ErrorCode.NO_LOGINS: "meshd does not run this bus, and so cannot give it logins.",
    ErrorCode.UNKNOWN_USER: "The fleet has no person of that name.",
    ErrorCode.UNKNOWN_MEMBER: "The fleet has no member of that name.",
    ErrorCode.UNKNOWN_UPLOAD: "The store lacks content that the document names. Upload it again.",
    ErrorCode.CLOSED: "The job takes no more items.",
    ErrorCode.NOT_FINAL: "The job or item has to end first.",
    ErrorCode.RESULTS_LOST: "The store no longer holds the results.",
    ErrorCode.UNAVAILABLE: "The leader is changing or the store is out of reach. Try again.",
    ErrorCode.INTERNAL: "A fault in the leader, which has logged it.",
}


class MeshdError(Exception):
    """A request was refused or could not be served. `code` is one of the protocol's error codes."""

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


def forbidden(message: str) -> MeshdError:
    return MeshdError(ErrorCode.FORBIDDEN, message)
