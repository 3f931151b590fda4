"""Takes in members' readings of a model's size: for a job, or for `meshd plan`, which has none."""

import hashlib
from typing import Any

from meshd.base.effects import Publish
from meshd.leader.handlers.procedures import Procedure, Until
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.workloads.registry import Workloads
from meshd_protocol import codec
from meshd_protocol.answers import SizedModel
from meshd_protocol.api import SizeModelRequest
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.messages import Sized, SizeRequest
from meshd_protocol.people import SHARED

_PATIENCE_SECONDS = 8


class ModelSizer:
    def __init__(self, state: LeaderState, workloads: Workloads) -> None:
        self._state = state
        self._workloads = workloads
        # For each open request, its token and by member the answer, if one has come.
        self._asking: dict[object, tuple[str, dict[str, Sized | None]]] = {}

    def on_sized(self, sized: Sized) -> None:
        if job := self._state.jobs.find(sized.job, sized.token):
            self._workloads[job].on_sized(sized)
        for token, answers in self._asking.values():
            if token == sized.token and sized.member.name in answers:
                answers[sized.member.name] = sized

    def size(self, request: SizeModelRequest, caller: str | None) -> Procedure[dict[str, Any]]:
        """Asks all the members at once, since a person waits, and takes the first that has the model."""
        state = self._state
        allowed = state.members if request.members is None else request.members
        names = sorted(name for name in state.members.up if name in allowed)
        answers: dict[str, Sized | None] = dict.fromkeys(names)
        # By the model, so that a repeated request joins the work that a member has begun.
        person = None if caller == SHARED else caller
        token = hashlib.sha256(codec.encode(request.model) + codec.pack(person)).hexdigest()[:16]
        for name in names:
            message = SizeRequest(
                token=token, job=0, model=request.model, person=person, hub_token=request.hub_token
            )
            state.journal.emit_now(Publish(state.settings.subjects.member("size", name), message))
        self._asking[key := object()] = token, answers
        replies = answers.values()
        yield Until(lambda: all(replies) or any(each and each.model for each in replies), _PATIENCE_SECONDS)
        del self._asking[key]
        # Members that agree are named together.
        causes: dict[str, list[str]] = {}
        for name, sized in answers.items():
            if sized and sized.model:
                return SizedModel(member=name, model=sized.model).model_dump(exclude_none=True)
            why = "no answer" if sized is None else sized.refusal.why if sized.refusal else "it refused"
            causes.setdefault(why, []).append(name)
        said = "; ".join(f"{', '.join(agreeing[:5])}: {why}" for why, agreeing in causes.items())
        code = ErrorCode.INVALID if all(answers.values()) else ErrorCode.UNAVAILABLE
        raise MeshdError(code, f"no member can size the model ({said or 'none is up'})")
