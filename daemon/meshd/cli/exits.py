"""The exit codes of commands, and how a signal ends one."""

import signal
from enum import IntEnum


class ExitCode(IntEnum):
    OK = 0
    JOB_FAILED = 1
    BAD_INPUT = 2
    OUT_OF_REACH = 3
    TIMED_OUT = 124
    INTERRUPTED = 130
    # What a shell reports for a program that SIGPIPE ended.
    BROKEN_PIPE = 141


def unwind_on_signals() -> None:
    """Makes SIGTERM and SIGHUP end the command as Ctrl-C does, so that it can undo what it has started."""

    def leave(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    for each in (signal.SIGTERM, signal.SIGHUP):
        # `nohup` asks for a signal to be ignored.
        if signal.getsignal(each) is not signal.SIG_IGN:
            signal.signal(each, leave)
