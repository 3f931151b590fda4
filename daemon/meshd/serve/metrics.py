"""The optional Prometheus endpoint. Only a daemon with a `[metrics]` port imports this.

No label names a job, so the number of samples is bounded by the fleet's size.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from meshd.leader.answers.listings import described
from meshd.leader.answers.status import state_of
from meshd.leader.term import Term
from meshd_protocol.errors import invalid
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobState


@dataclass(frozen=True)
class Standing:
    """How one daemon stands. `term` is there while it leads."""

    connected: bool
    slots: int
    term: Term | None


def gauges(standing: Standing) -> Iterator[GaugeMetricFamily]:
    yield GaugeMetricFamily("meshd_bus_connected", "Whether this daemon has the bus.", standing.connected)
    yield GaugeMetricFamily("meshd_slots", "Slots in use on this machine.", standing.slots)
    yield GaugeMetricFamily("meshd_leader", "Whether this daemon leads.", standing.term is not None)
    if term := standing.term:
        yield GaugeMetricFamily("meshd_epoch", "The number of this leader's epoch.", term.epoch.number)
        yield from _of_jobs(term)
        yield from _of_members([described(member) for member in term.members.values()])


def _of_jobs(term: Term) -> Iterator[GaugeMetricFamily]:
    states = Counter(state_of(job.record, job) for job in term.jobs.values())
    states.update(each.state for each in term.ledger.ended())
    rows = {(state.value,): states[state] for state in JobState}
    yield _family("jobs", "Jobs that the fleet keeps.", ["state"], rows)
    records = term.ledger.open.values()
    total, settled, failed = (
        sum(each.admitted.total for each in records),
        sum(len(each.settled) for each in records),
        sum(len(each.failed) for each in records),
    )
    rows = {("unfinished",): total - settled, ("succeeded",): settled - failed, ("failed",): failed}
    yield _family("items", "Items of the jobs that have not ended.", ["state"], rows)


def _of_members(members: list[MemberView]) -> Iterator[GaugeMetricFamily]:
    for name, field, text in (
        ("up", "up", "Whether the leader hears the member."),
        ("cordoned", "cordoned", "Whether the member is cordoned."),
        ("slots", "slots", "Slots in use."),
        ("cpus", "cpus", "CPUs offered."),
        ("cpus_claimed", "cpus_claimed", "CPUs claimed."),
        ("memory_bytes", "memory", "Memory offered."),
        ("memory_claimed_bytes", "memory_claimed", "Memory claimed."),
    ):
        yield _family(f"member_{name}", text, ["member"], {(m.name,): getattr(m, field) for m in members})
    busy = {(member.name,): bool(member.busy) for member in members}
    yield _family("member_busy", "Whether its owner is using the member.", ["member"], busy)
    devices = {(member.name, device.key): device for member in members for device in member.devices}
    for name, field, text in (
        ("healthy", "healthy", "Whether the device is healthy."),
        ("memory_bytes", "memory", "The device's memory."),
        ("memory_claimed_bytes", "claimed", "The device's memory that is claimed."),
        ("utilization", "utilization", "The share of the time that the device works, from 0 to 1."),
    ):
        rows = {labels: getattr(device, field) for labels, device in devices.items()}
        yield _family(f"device_{name}", text, ["member", "device"], rows)


def _family(name: str, text: str, labels: list[str], rows: Mapping[Any, float | None]) -> GaugeMetricFamily:
    """A figure that is not known has no sample."""
    family = GaugeMetricFamily(f"meshd_{name}", text, labels=labels)
    for values, figure in rows.items():
        if figure is not None:
            family.add_metric(values, figure)
    return family


_SCRAPE_SECONDS = 10


class _Figures(Collector):
    """It is called on the server's threads, and the state that it reads belongs to the event loop."""

    def __init__(self, standing: Callable[[], Standing]) -> None:
        self._standing = standing
        self._loop = asyncio.get_running_loop()

    def collect(self) -> list[GaugeMetricFamily]:
        async def read() -> list[GaugeMetricFamily]:
            return list(gauges(self._standing()))

        return asyncio.run_coroutine_threadsafe(read(), self._loop).result(_SCRAPE_SECONDS)


async def serve_metrics(address: str, port: int, standing: Callable[[], Standing]) -> None:
    registry = CollectorRegistry()
    registry.register(_Figures(standing))
    try:
        server, _ = start_http_server(port, address, registry)
    except OSError as error:
        raise invalid(f"[metrics]: cannot listen on {address}, port {port}: {error.strerror}") from None
    try:
        await asyncio.Event().wait()
    finally:
        server.shutdown()
        server.server_close()
