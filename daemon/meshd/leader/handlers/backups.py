"""Holds deletions back while a backup copies the streams.

A backup copies the journal first. If nothing is deleted meanwhile, the streams that it copies later have all
that this journal names. A hold is soft state: a new leader knows of none, and says so.
"""

from functools import partial
from typing import Any

from meshd.leader.events import Compact, Purge, Trim
from meshd.leader.handlers.procedures import Procedure, Procedures, Until
from meshd.leader.state.agenda import Timer
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol.answers import DeletionsHeld
from meshd_protocol.api import BackupRequest
from meshd_protocol.errors import ErrorCode, MeshdError

HOLD_SECONDS = 30.0
_PATIENCE_SECONDS = 1.5


class BackupHolds:
    def __init__(self, state: LeaderState, procedures: Procedures) -> None:
        self._state = state
        self._procedures = procedures
        # By backup, what it keeps.
        self._holds: dict[str, str] = {}

    def allow_deleting(self) -> bool:
        return not self._holds

    def allow_compacting(self) -> bool:
        return "everything" not in self._holds.values()

    def hold(self, request: BackupRequest) -> Procedure[dict[str, Any]]:
        state, name = self._state, request.backup
        renewed = self._holds.pop(name, None) is not None
        if request.keep != "nothing":
            self._holds[name] = request.keep
            state.timers.set(
                state.now + HOLD_SECONDS, partial(self._holds.pop, name, None), Timer.BACKUP, name
            )
        if request.keep == "everything":
            yield Until(self._nothing_is_deleting, _PATIENCE_SECONDS)
            if not self._nothing_is_deleting():
                raise MeshdError(ErrorCode.UNAVAILABLE, "the leader is still deleting what was forgotten")
        # A successor would delete as it pleases.
        state.journal.writer.confirm()
        return DeletionsHeld(renewed=renewed).model_dump()

    def _nothing_is_deleting(self) -> bool:
        return not any(isinstance(each, Compact | Purge | Trim) for each in self._procedures.operations)
