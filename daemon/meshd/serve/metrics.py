"""The optional Prometheus endpoint. Only a daemon with a `[metrics]` port imports this.

No label names a job, so the number of samples is bounded by the fleet's size.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from meshd.leader.handlers.status import FleetFigures
from meshd_protocol.errors import invalid
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobState


@dataclass(frozen=True)
class DaemonFigures:
    """One daemon's figures. `fleet` is there while it leads."""

    connected: bool
    slots: int
    fleet: FleetFigures | None


def gauges(figures: DaemonFigures) -> Iterator[GaugeMetricFamily]:
    yield GaugeMetricFamily("meshd_bus_connected", "Whether this daemon has the bus.", figures.connected)
    yield GaugeMetricFamily("meshd_slots", "Slots in use on this machine.", figures.slots)
    yield GaugeMetricFamily("meshd_leader", "Whether this daemon leads.", figures.fleet is not None)
    if fleet := figures.fleet:
        yield GaugeMetricFamily("meshd_epoch", "The number of this leader's epoch.", fleet.epoch)
        jobs = {(state.value,): fleet.jobs[state] for state in JobState}
        yield _family("jobs", "Jobs that the fleet keeps.", ["state"], jobs)
        items = {(state,): count for state, count in fleet.items.items()}
        yield _family("items", "Items of the jobs that have not ended.", ["state"], items)
        yield from _of_members(fleet.members)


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
    """Reads the figures on the event loop, which owns them, for the HTTP server's threads."""

    def __init__(self, figures: Callable[[], DaemonFigures]) -> None:
        self._figures = figures
        self._loop = asyncio.get_running_loop()

    def collect(self) -> list[GaugeMetricFamily]:
        async def read() -> list[GaugeMetricFamily]:
            return list(gauges(self._figures()))

        return asyncio.run_coroutine_threadsafe(read(), self._loop).result(_SCRAPE_SECONDS)


async def serve_metrics(address: str, port: int, figures: Callable[[], DaemonFigures]) -> None:
    registry = CollectorRegistry()
    registry.register(_Figures(figures))
    try:
        server, _ = start_http_server(port, address, registry)
    except OSError as error:
        raise invalid(f"[metrics]: cannot listen on {address}, port {port}: {error.strerror}") from None
    try:
        await asyncio.Event().wait()
    finally:
        server.shutdown()
        server.server_close()
