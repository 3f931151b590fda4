"""Serves `<fleet>.api.<verb>`: bytes in, a request to the state machine, bytes out."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from meshd.bus.driver import Scope
from meshd.bus.link import BusMessage
from meshd.bus.reader import Reader
from meshd.bus.stream import MESSAGE_ID
from meshd.leader.answers.plans import PagePlan, RunsPlan
from meshd.leader.answers.requests import record_of
from meshd.leader.events import Answer, Delivered, Event
from meshd.leader.shell.checkpoint_list import checkpoints_of
from meshd.leader.shell.inspection import Inspector
from meshd.leader.shell.paging import Pager
from meshd.leader.shell.shelf import Shelf
from meshd.leader.shell.sizing import Sizer
from meshd.leader.shell.submitting import Submitter
from meshd.leader.shell.uploads import Uploads
from meshd.leader.term import Term
from meshd.store.streams import Store
from meshd_protocol import api, codec, limits
from meshd_protocol.answers import StoreUse
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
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
        ask: Callable[[api.Request], Awaitable[Answer]],
        feed: Callable[[Event], None],
    ) -> None:
        self.shelf = Shelf(store)
        self.sizer = Sizer(store, term)
        self.uploads = Uploads(store, term, submissions, lambda: ask(api.EventsRequest()))
        self._scope = scope
        self._store = store
        self._feed = feed
        self._term = term
        self._submissions = submissions
        self._ask = ask
        self._pager = Pager(store, self.shelf)
        self._inspector = Inspector(store, self.shelf)
        self._submitter = Submitter(store, term, submissions, self.uploads, ask)
        self._open = 0

    def receive(self, message: BusMessage) -> None:
        if message.reply and not is_inbox(message.reply):
            self._scope.log.warning(
                "ignored a request whose reply subject is no inbox", reply=message.reply[:80]
            )
        elif self._open >= _MOST_OPEN_REQUESTS:
            self._refuse(message, ErrorCode.UNAVAILABLE, "the leader has too many requests open; try again")
        else:
            self._open += 1
            self._scope.start(self._serve(message))

    async def _serve(self, message: BusMessage) -> None:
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

    def _refuse(self, message: BusMessage, code: str, why: str) -> None:
        self._reply(message, {"error": {"code": code, "message": why[:2000]}})

    def _reply(self, message: BusMessage, answer: dict[str, Any]) -> None:
        # A chunk must not stand in front of the beacon.
        bulky = message.subject.endswith(".download") and self._store.bulk.connected
        if message.reply:
            link = self._store.bulk if bulky else self._scope.link
            link.publish(message.reply, fitted(answer, codec.format_of(message.data)))

    async def _answer(self, message: BusMessage) -> dict[str, Any]:
        verb = message.subject.rpartition(".")[2]
        # Only this header is passed on. Some others can disable a replicated stream.
        message_id = (message.headers or {}).get(MESSAGE_ID, "")[:200] or None
        if verb == "submit":
            return (await self._submitter.submit(message.data, message_id)).model_dump()
        if verb not in api.REQUESTS:
            raise invalid(f"unknown request {verb[:40]!r}; choose from submit, {', '.join(api.REQUESTS)}")
        fields = codec.load(message.data or b"{}")
        if verb == "upload":
            return await self.uploads.receive(fields, message_id)
        request = validate(api.REQUESTS[verb], fields)
        # The stream can acknowledge a job to its submitter before this leader has read it.
        if isinstance(request, api.JobRequest) and request.job > self._submissions.position:
            await self._submissions.catch_up()
        if isinstance(request, api.RetryRequest):
            return (await self._submitter.retry(request, message_id)).model_dump()
        if isinstance(request, api.CheckpointsRequest):
            record = record_of(self._term.ledger, request.job)
            return (await checkpoints_of(self._store, record, request.after)).model_dump()
        if isinstance(request, api.StoreRequest):
            return StoreUse(streams=await self._store.use(), job_bytes=self._term.job_bytes).model_dump()
        if isinstance(request, api.SizeModelRequest):
            return (await self.sizer.size(request)).model_dump(exclude_none=True)
        return await self._completed(request, await self._decided(request), codec.format_of(message.data))

    async def _decided(self, request: api.Request) -> dict[str, Any] | PagePlan | RunsPlan:
        answer = await self._ask(request)
        if isinstance(answer, MeshdError):
            raise answer
        return answer

    async def _completed(
        self, request: api.Request, answer: dict[str, Any] | PagePlan | RunsPlan, form: codec.Format
    ) -> dict[str, Any]:
        async def replan() -> RunsPlan:
            plan = await self._decided(request)
            assert isinstance(plan, RunsPlan)
            return plan

        match request, answer:
            case api.RecordRequest() as record, PagePlan() as page:
                return (await self._pager.piece(page, record.offset)).model_dump()
            case api.ResultsRequest() as results, PagePlan() as page:
                sent = await (
                    self._pager.batches(page) if results.batches else self._pager.records(page, form)
                )
                if sent["final"] and not results.failed:
                    self._feed(Delivered(page.status.id))
                return sent
            case api.LogsRequest() as logs, RunsPlan() as runs:
                return await self._inspector.logs(runs, logs, form, replan)
            case _, RunsPlan(item=item) as runs if item:
                return (await self._inspector.status(runs, item)).model_dump()
            case api.DownloadRequest() as download, _:
                tokens = record_of(self._term.ledger, download.job).tokens
                return {"data": await self._pager.chunk(tokens, download.object, download.chunk)}
        assert isinstance(answer, dict)
        return answer


def fitted(answer: dict[str, Any], form: codec.Format) -> bytes:
    """Rows have no fixed size, so a list of them is halved until the answer fits a message."""
    while len(data := codec.dump(answer, form)) > limits.MESSAGE_BYTES:
        name = next(
            (name for name in ("jobs", "members", "picks", "endpoints", "runs") if name in answer), ""
        )
        if not (half := len(answer.get(name, ())) // 2):
            break
        if name == "runs":
            answer = answer | {name: answer[name][half:], "earlier_runs": answer["earlier_runs"] + half}
        else:
            answer = answer | {name: answer[name][:half]} | ({"more": True} if "more" in answer else {})
    return data
