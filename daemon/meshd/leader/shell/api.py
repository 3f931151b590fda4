"""Serves `<fleet>.api.<verb>`: bytes in, a request to the state machine, bytes out."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from meshd.bus.link import Message
from meshd.bus.reader import Reader
from meshd.bus.store import Store, read_chunk
from meshd.bus.stream import MESSAGE_ID
from meshd.driver import Scope
from meshd.leader.events import Answer, PagePlan
from meshd.leader.lifecycle import refusal_to_admit
from meshd.leader.shell.intake import upload_bounds
from meshd.leader.shell.paging import Pager
from meshd.leader.term import Term
from meshd_protocol import api, chunks, codec
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.job import JobState, parse_job
from meshd_protocol.models import validate
from meshd_protocol.subjects import is_inbox

_MOST_OPEN_REQUESTS = 10_000


class Api:
    def __init__(
        self,
        scope: Scope,
        store: Store,
        term: Term,
        submissions: Reader,
        pager: Pager,
        ask: Callable[[api.Request], Awaitable[Answer]],
    ) -> None:
        self._scope = scope
        self._store = store
        self._term = term
        self._submissions = submissions
        self._pager = pager
        self._ask = ask
        self._open = 0

    def receive(self, message: Message) -> None:
        if message.reply and not is_inbox(message.reply):
            self._scope.log.warning(
                "ignored a request whose reply subject is no inbox", reply=message.reply[:80]
            )
        elif self._open >= _MOST_OPEN_REQUESTS:
            self._refuse(message, ErrorCode.UNAVAILABLE, "the leader has too many requests open; try again")
        else:
            self._open += 1
            self._scope.start(self._serve(message))

    async def _serve(self, message: Message) -> None:
        try:
            self._reply(message, await self._answer(message))
        except MeshdError as error:
            self._refuse(message, error.code, error.message)
        except asyncio.CancelledError:
            self._refuse(message, ErrorCode.UNAVAILABLE, "the leader is changing; try again")
            raise
        except Exception as error:
            self._scope.log.exception("a request failed", subject=message.subject)
            self._refuse(message, ErrorCode.INTERNAL, f"the leader failed on this request: {error!r:.200}")
        finally:
            self._open -= 1

    def _refuse(self, message: Message, code: str, why: str) -> None:
        self._reply(message, {"error": {"code": code, "message": why[:2000]}})

    def _reply(self, message: Message, answer: dict[str, Any]) -> None:
        if message.reply:
            self._scope.link.publish(message.reply, codec.dump(answer, codec.format_of(message.data)))

    async def _answer(self, message: Message) -> dict[str, Any]:
        verb = message.subject.rpartition(".")[2]
        if verb == "submit":
            return await self._submit(message)
        if verb not in api.REQUESTS:
            raise invalid(f"unknown request {verb[:40]!r}; choose from submit, {', '.join(api.REQUESTS)}")
        request = validate(api.REQUESTS[verb], codec.load(message.data or b"{}"))
        if isinstance(request, api.UploadRequest):
            return await self._upload(request)
        # The stream can acknowledge a job to its submitter before this leader has read it.
        if isinstance(request, api.JobRequest) and request.job > self._submissions.position:
            await self._submissions.catch_up()
        answer = await self._ask(request)
        if isinstance(answer, PagePlan):
            if isinstance(request, api.ResultsRequest) and request.batches:
                return await self._pager.batches(answer)
            return await self._pager.records(answer, codec.format_of(message.data))
        if isinstance(answer, MeshdError):
            raise answer
        if isinstance(request, api.DownloadRequest) and (record := self._term.ledger.job(request.job)):
            subject = self._store.subjects.object(record.admitted.token, request.object, str(request.chunk))
            return {"data": await read_chunk(self._store.objects, subject)}
        return answer

    async def _submit(self, message: Message) -> dict[str, Any]:
        document = parse_job(codec.load(message.data))
        job = self._term.ledger.keys.get(document.idempotency_key or "")
        if job is None:
            if refusal := refusal_to_admit(self._term):
                raise over_limit(refusal)
            if document.upload:
                await upload_bounds(self._store, document.upload)
            elif document.inputs:
                list(chunks.cut(document.inputs))
            # Only this header is passed on. Some others can disable a replicated stream.
            retry_id = (message.headers or {}).get(MESSAGE_ID, "")[:200] or None
            job = (
                await self._store.submissions.append(self._store.subjects.submit, message.data, id=retry_id)
            ).seq
            await self._submissions.reach(job)
        status = await self._ask(api.StatusRequest(job=job))
        if not isinstance(status, dict):
            return {"job": job}
        if status["state"] == JobState.REJECTED:
            raise over_limit(status["reason"])
        return {"job": status["id"], "state": status["state"], "reason": status["reason"]}

    async def _upload(self, request: api.UploadRequest) -> dict[str, Any]:
        upload = request.upload or secrets.token_hex(8)
        if upload in self._term.ledger.uploads:
            raise invalid("upload: a job uses these inputs already, so they cannot change")
        for chunk in list(chunks.fitted(request.inputs, request.offset)):
            await self._store.put_inputs(upload, chunk)
        return {"upload": upload}
