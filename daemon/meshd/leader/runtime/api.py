"""Serves `<fleet>.api.<verb>`: bytes in, a request to the state machine, bytes out."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from meshd.bus.driver import Scope
from meshd.bus.link import BusMessage
from meshd.bus.stream import MESSAGE_ID, REQUEST_ID
from meshd.leader.events import Delivered, InputsPlan, ItemsPlan, ObjectsPlan, PagePlan, RunsPlan, Submit
from meshd.leader.runtime.inspection import Inspector
from meshd.leader.runtime.results import Pager, ResultCache
from meshd.leader.runtime.uploads import Uploads
from meshd.store.objects import best_first, saves_on
from meshd.store.streams import Store
from meshd_protocol import api, codec, limits
from meshd_protocol.answers import Checkpoints, SavedCheckpoint, StoreUse
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.limits import PAGE_ROWS
from meshd_protocol.models import validate
from meshd_protocol.subjects import is_inbox

_MAX_OPEN_REQUESTS = 10_000
_LISTS = ("jobs", "members", "services", "picks", "endpoints", "runs")


@dataclass(eq=False)
class ApiServer:
    _scope: Scope
    _store: Store
    _cache: ResultCache
    _uploads: Uploads
    # Takes a request, its message id and its caller to the state machine, and returns the answer.
    _ask: Callable[[api.Request | Submit, str | None, str | None], Awaitable[Any]]
    _feed: Callable[[Delivered], None]

    def __post_init__(self) -> None:
        self._pager = Pager(self._store, self._cache)
        self._inspector = Inspector(self._store, self._cache)
        self._open = 0

    def receive(self, message: BusMessage) -> None:
        if message.reply and not is_inbox(message.reply):
            reply = message.reply[:80]
            self._scope.log.warning("ignored a request whose reply subject is no inbox", reply=reply)
        elif self._open >= _MAX_OPEN_REQUESTS:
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
        verb, caller = message.subject.rpartition(".")[2], self._store.subjects.caller(message.subject)
        # Only the id is passed on. Some other headers can disable a replicated stream.
        message_id = (message.headers.get(MESSAGE_ID) or message.headers.get(REQUEST_ID, ""))[:200] or None
        request: api.Request | Submit
        if verb == "submit":
            request = Submit(message.data)
        elif verb == "upload":
            return await self._uploads.receive(message.data or b"{}", message_id, caller)
        elif verb in api.VERBS and issubclass(model := api.VERBS[verb].request, api.Request):
            request = validate(model, codec.load(message.data or b"{}"))
        else:
            raise invalid(f"unknown request {verb[:40]!r}; choose from {', '.join(api.VERBS)}")
        answer = await self._ask(request, message_id, caller)
        return await self._complete(request, caller, answer, codec.format_of(message.data))

    async def _complete(
        self, request: api.Request | Submit, caller: str | None, answer: Any, form: codec.Format
    ) -> dict[str, Any]:
        """Fills in what the state machine has only planned."""
        match request, answer:
            case api.RecordRequest(offset=offset), PagePlan() as page:
                return (await self._pager.piece(page, offset)).model_dump()
            case api.ResultsRequest() as results, PagePlan() as page:
                filling = self._pager.batches(page) if results.batches else self._pager.records(page, form)
                sent = await filling
                if sent["final"] and not results.failed:
                    self._feed(Delivered(page.status.id))
                return sent
            case api.FilesRequest(), PagePlan() as page:
                return (await self._pager.files(page)).model_dump()
            case _, InputsPlan() as inputs:
                return (await self._inspector.inputs(inputs, form)).model_dump()
            case _, ItemsPlan() as items:
                return await self._inspector.items(items)
            case api.TerminalRequest() as terminal, RunsPlan() as runs:
                return (await self._inspector.terminal(runs, terminal)).model_dump()
            case api.LogsRequest() as logs, RunsPlan() as runs:
                return await self._inspector.logs(runs, logs, form, lambda: self._ask(logs, None, caller))
            case _, RunsPlan(item=item) as runs if item:
                return (await self._inspector.status(runs, item)).model_dump()
            case api.DownloadRequest() as download, ObjectsPlan(tokens):
                return {"data": await self._pager.chunk(tokens, download.object, download.chunk)}
            case api.CheckpointsRequest(after=after), ObjectsPlan(tokens):
                return (await _list_checkpoints(self._store, tokens, after)).model_dump()
            case api.StoreRequest(), _:
                return StoreUse(streams=await self._store.use(), **answer).model_dump()
        assert isinstance(answer, dict)
        return answer


async def _list_checkpoints(store: Store, tokens: tuple[str, ...], after: int) -> Checkpoints:
    """Lists the latest save of each item. A retry has those of the jobs before it, where it has none."""
    subjects: dict[tuple[int, int], str] = {}
    for token in reversed(tokens):
        for subject in await store.objects.subjects(store.subjects.object(token, "checkpoint", "*")):
            index, _, rank = subject.rpartition(".")[2].partition("-")
            subjects[int(index), int(rank)] = subject
    indexes = sorted({index for index, _ in subjects if index >= after})
    stop = indexes[PAGE_ROWS] if len(indexes) > PAGE_ROWS else None
    found = [
        SavedCheckpoint(index=index, rank=rank, object=save.object, chunks=save.chunks)
        for index, rank in sorted(subjects)
        if index >= after and (stop is None or index < stop)
        for save in best_first(await saves_on(store, subjects[index, rank]))[:1]
    ]
    return Checkpoints(checkpoints=found, gang=any(rank for _, rank in subjects), next=stop)


def fitted(answer: dict[str, Any], form: codec.Format) -> bytes:
    """Encodes an answer. Rows have no fixed size, so a list of them is halved until it fits a message."""
    while len(data := codec.dump(answer, form)) > limits.MESSAGE_BYTES:
        name = next((name for name in _LISTS if name in answer), "")
        if not (half := len(answer.get(name, ())) // 2):
            break
        if name == "runs":
            answer = answer | {name: answer[name][half:], "earlier_runs": answer["earlier_runs"] + half}
        else:
            answer = answer | {name: answer[name][:half]} | ({"more": True} if "more" in answer else {})
    return data
