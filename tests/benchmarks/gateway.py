"""What the gateway adds to a request, beside the same request to the engine, which is a stand-in."""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil

from meshd_protocol.limits import MIB
from tests.benchmarks.measuring import Figures, running_fleet, spread
from tests.fleet.harness import wait_until
from tests.fleet.models.calling import CHAT, TINY, Gateway, chat_engine, ready_on

_REQUESTS, _STREAMS, _TOKENS_A_SECOND, _STREAM_SECONDS = 500, 500, 10, 20


def gateway(rounds: int) -> Figures:
    with (
        tempfile.TemporaryDirectory() as gates,
        running_fleet("only", engines=chat_engine(Path(gates))) as fleet,
    ):
        job = fleet.submit(model=TINY, name="tiny")
        wait_until(lambda: ready_on(fleet, job), "the engine")
        engine, started = fleet.api("endpoints", job=job), Gateway.start(fleet)
        sides = (engine["urls"][0], engine["key"]), (started.url.removesuffix("/v1"), started.key)
        pairs = [[asyncio.run(_first_token_ms(*side)) for side in sides] for _ in range(rounds)]
        yield "first token from the engine, ms", spread([direct for direct, _ in pairs])
        yield "added by the gateway, ms", spread([through - direct for direct, through in pairs])
        process = psutil.Process(started.process.pid)
        yield "gateway with no stream: RSS, MiB", f"{process.memory_info().rss / MIB:.0f}"
        for wave in range(1, 4):
            early, late, share = asyncio.run(_many_streams(*sides[1], process))
            yield (
                f"{_STREAMS} streams, wave {wave}: RSS early and late, MiB; CPU",
                f"{early:.0f}, {late:.0f}; {share:.0f}%",
            )


def _session(url: str, key: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url, headers={"Authorization": f"Bearer {key}"}, connector=aiohttp.TCPConnector(limit=0)
    )


async def _first_token_ms(url: str, key: str) -> float:
    seconds = []
    async with _session(url, key) as session:
        for _ in range(_REQUESTS):
            began = time.perf_counter()
            async with session.post(CHAT, json={"model": "tiny", "stream": True, "tokens": 1}) as response:
                assert (await response.content.readany()).startswith(b"data: ")
                seconds.append(time.perf_counter() - began)
                await response.read()
    return 1000 * statistics.median(seconds)


async def _many_streams(url: str, key: str, process: psutil.Process) -> tuple[float, float, float]:
    tokens = _TOKENS_A_SECOND * _STREAM_SECONDS
    body = {"model": "tiny", "stream": True, "tokens": tokens, "pause": 1 / _TOKENS_A_SECOND}

    async def stream() -> None:
        async with session.post(CHAT, json=body) as response:
            assert (await response.read()).count(b"data: ") == tokens + 1

    async with _session(url, key) as session, asyncio.TaskGroup() as tasks:
        for _ in range(_STREAMS):
            tasks.create_task(stream())
        await asyncio.sleep(3)
        early, _ = process.memory_info().rss, process.cpu_percent()
        await asyncio.sleep(_STREAM_SECONDS - 4)
        assert process.num_fds() > 2 * _STREAMS
        return early / MIB, process.memory_info().rss / MIB, process.cpu_percent()
