"""Has a member size a model for `plan`, which has no job to do it for."""

import asyncio
import contextlib
import hashlib

from meshd.leader.term import Term
from meshd.store.streams import Store
from meshd_protocol import codec
from meshd_protocol.answers import SizedModel
from meshd_protocol.api import SizeModelRequest
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.messages import Sized, SizeRequest

_PATIENCE_SECONDS = 8


class Sizer:
    def __init__(self, store: Store, term: Term) -> None:
        self._store = store
        self._term = term
        self._answers: dict[asyncio.Queue[Sized], str] = {}

    def take(self, sized: Sized) -> None:
        for answers, token in self._answers.items():
            if token == sized.token:
                answers.put_nowait(sized)

    async def size(self, request: SizeModelRequest) -> SizedModel:
        members = [
            name for name in self._term.listening if request.members is None or name in request.members
        ]
        refusals, answers = dict.fromkeys(sorted(members), ""), asyncio.Queue[Sized]()
        # By the model, so that a repeated request joins the work that a member has begun.
        token = self._answers[answers] = hashlib.sha256(codec.encode(request.model)).hexdigest()[:16]
        try:
            data = codec.encode(SizeRequest(token=token, job=0, model=request.model))
            for name in members:
                self._store.link.publish(self._store.subjects.member("size", name), data)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    while not all(refusals.values()):
                        sized = await answers.get()
                        if sized.member.name not in refusals:
                            continue
                        if sized.model:
                            return SizedModel(member=sized.member.name, model=sized.model)
                        refusals[sized.member.name] = sized.refusal.why if sized.refusal else "it refused"
        finally:
            del self._answers[answers]
        # Members that agree are named together.
        causes: dict[str, list[str]] = {}
        for name, why in refusals.items():
            causes.setdefault(why or "no answer", []).append(name)
        said = "; ".join(f"{', '.join(names[:5])}: {why}" for why, names in causes.items())
        code = ErrorCode.INVALID if all(refusals.values()) else ErrorCode.UNAVAILABLE
        raise MeshdError(code, f"no member can size the model ({said or 'none is up'})")
