"""Placing a model on a large fleet, once for each rung."""

import random
from functools import partial

from meshd.serving.placement import candidates
from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.job import parse_job
from meshd_protocol.limits import GIB
from tests.benchmarks.measuring import Figures, spread, timed

_MEMBERS = 1000
_DEVICES = 8


def _llama(gib: int, **options: bool) -> dict[str, object]:
    return {
        "engine": "llama.cpp",
        "layers": 128,
        "layer_bytes": gib * GIB // 128,
        "output_bytes": GIB,
    } | options


def _vllm(gib: int) -> dict[str, object]:
    return {"engine": "vllm", "weight_bytes": gib * GIB, "heads": 64, "distributed": True}


_MODELS = {
    "llama.cpp on one device": _llama(8),
    "llama.cpp on several devices": _llama(90),
    "llama.cpp on several members": _llama(2000, distributed=True),
    "llama.cpp offloaded in part": _llama(400, cpu_offload=True),
    "vLLM on one device": _vllm(8),
    "vLLM on several devices": _vllm(90),
    "vLLM on several members": _vllm(2000),
}


def models(rounds: int) -> Figures:
    chance = random.Random(0)
    members = [
        MemberView(
            name=f"ws{number}",
            memory=512 * GIB,
            devices=[
                Device(backend="cuda", index=index, memory=24 * GIB, others_memory=chance.randrange(2 * GIB))
                for index in range(_DEVICES)
            ],
        )
        for number in range(_MEMBERS)
    ]
    for name, model in _MODELS.items():
        for strategy in ("spread", "binpack"):
            job = parse_job({"model": model, "strategy": strategy})
            place = partial(candidates, job, job.model, members)
            found = len(place())
            samples = [1000 * timed(place) for _ in range(rounds)]
            yield f"{name}, {strategy}, ms", f"{spread(samples, '.0f')} for {found:,} candidates"
