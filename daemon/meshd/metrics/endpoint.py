"""Serves the figures over HTTP. Only a daemon with a `[metrics]` port imports this."""

import asyncio
from collections.abc import Callable

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from meshd.metrics.figures import Standing, gauges
from meshd_protocol.errors import invalid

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
