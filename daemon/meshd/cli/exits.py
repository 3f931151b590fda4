"""The exit codes of every command."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    JOB_FAILED = 1
    BAD_INPUT = 2
    OUT_OF_REACH = 3
    TIMED_OUT = 124
    INTERRUPTED = 130
    # What a shell reports for a program that SIGPIPE ended.
    BROKEN_PIPE = 141
