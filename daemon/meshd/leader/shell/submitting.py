"""The two requests that make a job. Each is checked, then stored like a submission from anybody."""

import asyncio
from collections.abc import Awaitable, Callable

from meshd.bus.reader import Reader
from meshd.leader.answers.requests import record_of
from meshd.leader.events import Answer, Receipt
from meshd.leader.jobs import dependencies, retrying
from meshd.leader.jobs.lifecycle import refusal_to_admit
from meshd.leader.shell.intake import submitted_job
from meshd.leader.shell.uploads import Uploads
from meshd.leader.term import Term
from meshd.store.streams import Store
from meshd_protocol import api, chunks
from meshd_protocol.answers import Accepted, Retried
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.job import JobDocument, JobState

# On a stored submission, the job that it retries.
RETRIES = "Meshd-Retries"


class Submitter:
    def __init__(
        self,
        store: Store,
        term: Term,
        submissions: Reader,
        uploads: Uploads,
        ask: Callable[[api.Request], Awaitable[Answer]],
    ) -> None:
        self._store = store
        self._term = term
        self._submissions = submissions
        self._uploads = uploads
        self._ask = ask
        # So that a repeat finds the job that the first copy made.
        self._retrying = asyncio.Lock()

    async def submit(self, data: bytes, message_id: str | None) -> Accepted:
        return await self._accepted(await self._stored(submitted_job(data), data, message_id, {}))

    async def retry(self, request: api.RetryRequest, message_id: str | None) -> Retried:
        ledger = self._term.ledger
        async with self._retrying:
            await self._submissions.catch_up()
            record = record_of(ledger, request.job)
            retrying.check_retriable(record)
            items = record.admitted.total - len(record.settled) + len(record.failed)
            document = retrying.document_for(ledger, record, request.options)
            job = retrying.under_way(ledger, record, document) if items else record.admitted.job
            if job is None:
                headers = {RETRIES: retrying.reference(record)}
                job = await self._stored(document, document.packed(), message_id, headers)
                made = ledger.job(job)
                if made and not made.admitted.rejected and record.admitted.token not in made.admitted.lineage:
                    raise invalid(f"idempotency_key: job {job} has it, and is no retry of job {request.job}")
        return Retried(items=items, **dict(await self._accepted(job)))

    async def _stored(
        self, document: JobDocument, data: bytes, message_id: str | None, headers: dict[str, str]
    ) -> int:
        if (job := self._term.ledger.keys.get(document.idempotency_key or "")) is not None:
            return job
        if refusal := refusal_to_admit(self._term):
            raise over_limit(refusal)
        if max([0, *document.after, *document.after_any]) > self._submissions.position:
            await self._submissions.catch_up()
        ledger = self._term.ledger
        if unknown := dependencies.unknown(ledger, document, ledger.submissions_seq + 1):
            raise MeshdError(ErrorCode.UNKNOWN_JOB, unknown)
        await self._uploads.check(document)
        if document.inputs:
            list(chunks.cut(document.inputs))
        store = self._store
        job = (
            await store.submissions.append(store.subjects.submit, data, id=message_id, headers=headers)
        ).seq
        await self._submissions.reach(job)
        return job

    async def _accepted(self, job: int) -> Accepted:
        status = await self._ask(Receipt(job=job))
        if not isinstance(status, dict):
            return Accepted(job=job)
        if status["state"] == JobState.REJECTED:
            raise over_limit(status["reason"])
        return Accepted(job=status["id"], state=status["state"], reason=status["reason"])
