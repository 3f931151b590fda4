"""Runs the decisions that take several steps, such as admitting a job or deleting an upload.

A procedure is a generator. It yields an operation and is resumed with the result, or it yields an `Until`.
It only ever runs inside `Leader.handle`, so it is as deterministic as the rest. Other events are handled
at each `yield`: what was read before one may no longer hold after it.
"""

import itertools
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from meshd.leader.events import CatchUpSubmissions, Completed, Operation
from meshd.leader.state.agenda import Timer
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol.errors import MeshdError

Step = TypeVar("Step")
T = TypeVar("T")

_RETRY_SECONDS, _TRIES = 0.5, 7


@dataclass(frozen=True)
class Until:
    """Waits for a condition, which is checked after every event, or for `timeout` seconds."""

    holds: Callable[[], object] = lambda: False
    timeout: float | None = None


Procedure = Generator[Operation | Until, Any, T]


def advance(steps: Generator[Step, Any, None], result: object) -> Step | None:
    """Resumes a generator with a result, or raises an error in it. Returns its next step, if it has one."""
    try:
        return steps.throw(result) if isinstance(result, MeshdError) else steps.send(result)
    except StopIteration:
        return None


class Procedures:
    def __init__(self, state: LeaderState) -> None:
        self._state = state
        # By the operation's identity, since two procedures may ask for equal ones. The entry keeps it alive.
        self._operating: dict[int, tuple[Operation, Procedure[None]]] = {}
        self._waiting: dict[int, tuple[Until, Procedure[None]]] = {}
        self._numbers = itertools.count()

    @property
    def operations(self) -> list[Operation]:
        """Those that are under way."""
        return [operation for operation, _ in self._operating.values()]

    def start(self, procedure: Procedure[None]) -> None:
        self._run(procedure, None)

    def on_completed(self, event: Completed) -> None:
        _, procedure = self._operating.pop(id(event.operation))
        self._run(procedure, event.result)

    def resume_ready(self) -> bool:
        """Resumes the procedures whose conditions hold, and returns whether there were any."""
        resumed = False
        for number, (until, _) in list(self._waiting.items()):
            if until.holds():
                resumed = True
                self._wake(number)
        return resumed

    def _wake(self, number: int) -> None:
        self._state.timers.cancel(Timer.PROCEDURE, number)
        self._run(self._waiting.pop(number)[1], None)

    def _run(self, procedure: Procedure[None], result: object) -> None:
        step = advance(procedure, result)
        while isinstance(step, Until) and step.holds():
            step = advance(procedure, None)
        if isinstance(step, Until):
            self._waiting[number := next(self._numbers)] = step, procedure
            if step.timeout is not None:
                due = self._state.now + step.timeout
                self._state.timers.set(due, partial(self._wake, number), Timer.PROCEDURE, number)
        elif step is not None:
            self._operating[id(step)] = step, procedure
            self._state.journal.emit_now(step)


def catch_up_with_submissions(state: LeaderState) -> Procedure[None]:
    """Waits until every job that the stream has acknowledged so far is in the ledger."""
    seq = yield CatchUpSubmissions()
    yield Until(lambda: state.ledger.submissions_seq >= seq)


def wait_for_journal(state: LeaderState) -> Procedure[None]:
    """Waits until every record so far is stored. A deletion ignores the fence, so it has to come after."""
    writer = state.journal.writer
    yield Until(partial(writer.has_done, writer.asked))


def with_retries(state: LeaderState, chore: Callable[[], Procedure[None]]) -> Procedure[None]:
    """Runs a chore on the store, and gives it up after about a minute. What it leaves is found later."""
    for tries in range(_TRIES):
        try:
            return (yield from chore())
        except MeshdError as error:
            why = error.message
        yield Until(timeout=_RETRY_SECONDS * 2**tries)
    state.journal.log("warning", "could not tidy the store; it is tried again later", why=why)
