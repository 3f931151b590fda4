"""What each page shows, from the public client. All open pages share one request to the leader."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import asdict
from typing import Any, TypeVar

from cachetools import LRUCache

from meshd.client.async_client import AsyncClient
from meshd.client.discovery import login_name
from meshd.client.failures import FailureSummary
from meshd.client.rates import RateEstimator, seconds_left
from meshd_protocol.answers import JobStatus
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.fleet import MemberView
from meshd_protocol.history import DAY_SECONDS, UsageKey
from meshd_protocol.job import STATE_GROUPS

T = TypeVar("T")
View = dict[str, Any]
JOB_ROWS, ITEM_ROWS = 50, 25
_MAX_FAILURES_READ, _FAILURE_GROUPS, _MAX_PICKS, _MAX_EVENTS = 2000, 10, 50, 12
_USAGE_SECONDS = 15
_MEMBER_FIELDS = {
    *("name", "up", "leader", "cordoned", "busy", "unavailable", "cpus", "cpus_claimed", "memory"),
    *("memory_available", "others_cpu", "holders", "failed", "device_errors"),
}
_DEVICE_FIELDS = {"name", "memory", "memory_used", "utilization", "healthy", "problem", "unavailable"}


class Views:
    def __init__(self, client: AsyncClient) -> None:
        self.client = client
        self._kept = LRUCache[Hashable, tuple[float, asyncio.Task[Any]]](256)
        self._rates = LRUCache[int, RateEstimator](1000)
        self._members = self._open_jobs = 0

    @property
    def period(self) -> float:
        """How often pages ask again. A larger fleet's leader has more to describe, and less time for it."""
        return 1 + self._members / 250 + self._open_jobs / 5000

    async def fleet(self) -> View:
        members, jobs, events, store = await asyncio.gather(
            self._member_rows(),
            self._shared("counts", self.period, lambda: self.client.current_jobs(1)),
            self._shared("events", 2 * self.period, self.client.events),
            self._shared("store", 10 * self.period, self.client.store_use),
        )
        self._open_jobs = jobs.open
        return {
            "members": members,
            "open": jobs.open,
            "finished": jobs.finished,
            "events": [each.model_dump() for each in events[::-1][:_MAX_EVENTS]],
            "store": [each.model_dump() for each in store.streams if each.stream in ("results", "objects")],
        }

    async def me(self) -> View:
        me = await self._shared("me", 60, self.client.whoami)
        return {"user": me.user or login_name(), "admin": me.admin}

    async def jobs(self, group: str | None, user: str | None, skip: int) -> View:
        filters = {"states": STATE_GROUPS.get(group or ""), "user": user or None}
        page = await self._shared(
            ("jobs", group, user, skip),
            self.period,
            lambda: self.client.current_jobs(JOB_ROWS, skip=skip, **filters),
        )
        self._open_jobs = page.open
        return {"jobs": list(map(self._job_row, page.jobs)), "matching": page.matching, "rows": JOB_ROWS}

    async def job(self, job: int) -> View:
        handle = self.client.job(job)
        status = await self._shared(("status", job), self.period / 2, handle.status)
        try:
            spans = await self._shared(("timeline", job, status.state), self.period, handle.timeline)
        except MeshdError as error:
            if error.code != ErrorCode.FORBIDDEN:
                raise
            return {"job": self._job_row(status), "private": True}
        return {"job": self._job_row(status), "private": False, "spans": [vars(each) for each in spans]}

    async def why(self, job: int) -> View:
        answer = await self._shared(("why", job), 3 * self.period, self.client.job(job).explain)
        return {
            "reason": answer["reason"],
            "picks": answer["picks"][:_MAX_PICKS],
            "count": len(answer["picks"]),
        }

    async def failures(self, job: int) -> View:
        async def read() -> View:
            summary, count = FailureSummary(), 0
            async with contextlib.aclosing(self.client.job(job).pages(failed=True, follow=False)) as pages:
                async for page in pages:
                    for record in page.records():
                        summary.add(record)
                        if (count := count + 1) == _MAX_FAILURES_READ:
                            break
                    if count == _MAX_FAILURES_READ:
                        break
            groups, others = summary.largest(_FAILURE_GROUPS)
            return {"groups": list(map(asdict, groups)), "others": others, "read": count}

        status = await self._shared(("status", job), self.period / 2, self.client.job(job).status)
        # They change only with their number, and in a job with many not by much.
        return await self._shared(("failures", job, min(status.failed, 100), status.state), 30, read)

    async def items(self, job: int, after: int) -> View:
        page = await self._shared(
            ("items", job, after), self.period, lambda: self.client.job(job).item_page(after, ITEM_ROWS)
        )
        return page.model_dump() | {"rows": ITEM_ROWS}

    async def services(self) -> View:
        services = await self._shared("services", self.period, self.client.services)
        return {"services": [each.model_dump(exclude={"key", "ticket"}) for each in services]}

    async def usage(self, days: int) -> View:
        today = time.time() // DAY_SECONDS
        since = (today - days + 1) * DAY_SECONDS

        async def rows(by: UsageKey) -> list[View]:
            table = await self._shared(
                ("usage", by, since), _USAGE_SECONDS * self.period, lambda: self.client.usage(by, since)
            )
            return [vars(row) for row in table.rows]

        by_user, by_member, by_day, members = await asyncio.gather(
            rows("user"), rows("member"), rows("day"), self._member_rows(_USAGE_SECONDS)
        )
        offers = {
            each["name"]: {"cpus": each["cpus"] or 0, "devices": len(each["devices"])} for each in members
        }
        return {"user": by_user, "member": by_member, "day": by_day, "offers": offers, "now": time.time()}

    def forget(self) -> None:
        """Call it after a change, so that the next answer shows it."""
        for key in [key for key in self._kept if key != "members"]:
            del self._kept[key]

    async def _member_rows(self, patience: float = 1) -> list[View]:
        period = 1 + self._members / 50

        async def read() -> list[View]:
            members = await self.client.members(max_age=period if self._members > JOB_ROWS else 0)
            self._members = len(members)
            return list(map(_member_row, members))

        return await self._shared("members", patience * period, read)

    def _job_row(self, job: JobStatus) -> View:
        rate = None
        if not (job.state.final or job.service):
            rate = self._rates.setdefault(job.id, RateEstimator()).rate(job)
        left = seconds_left(job, rate) if job.running else None
        return job.model_dump(exclude={"by_member"}) | {"final": job.state.final, "rate": rate, "left": left}

    async def _shared(self, key: Hashable, seconds: float, ask: Callable[[], Awaitable[T]]) -> T:
        """An answer that is at most about this old. A failure is not kept."""

        async def asking() -> T:
            return await ask()

        asked_at, task = self._kept.get(key, (0.0, None))
        if task is None or (
            task.done() and (task.exception() or time.monotonic() > asked_at + 0.9 * seconds)
        ):
            task = asyncio.create_task(asking())
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._kept[key] = time.monotonic(), task
        answer: T = await asyncio.shield(task)
        return answer


def _member_row(member: MemberView) -> View:
    devices = [
        {"key": each.key, "claimed": bool(each.claimed or each.claimed_millis)}
        | each.model_dump(include=_DEVICE_FIELDS)
        for each in member.devices
    ]
    return member.model_dump(include=_MEMBER_FIELDS) | {"devices": devices}
