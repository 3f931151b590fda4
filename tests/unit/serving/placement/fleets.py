"""Small fleets and models, as a fleet file and a job would give them."""

from typing import Any

from meshd.serving.placement import candidates, shortfall
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import parse_job
from meshd_protocol.limits import GIB
from meshd_protocol.placement import Candidate

Json = dict[str, Any]


def member(name: str, *devices: float | Json, ram: float = 256, **fields: Any) -> MemberView:
    """A device is its GiB, or its fields."""
    described = [each if isinstance(each, dict) else gpu(each) for each in devices]
    listed = [{"index": index} | each for index, each in enumerate(described)]
    return MemberView.model_validate({"name": name, "memory": int(ram * GIB), "devices": listed} | fields)


def gpu(gib: float, **fields: Any) -> Json:
    return {"backend": "cuda", "memory": int(gib * GIB)} | fields


def llama(blocks: int, **fields: Any) -> Json:
    """A GiB for each block, for the output, for each device's overhead, and of RAM."""
    sizes = {"layer_bytes": GIB * 3 // 4, "kv_bytes_per_layer": GIB // 4, "output_bytes": GIB}
    return {"engine": "llama.cpp", "layers": blocks, "device_overhead": GIB, "ram": GIB} | sizes | fields


def vllm(need_gib: float, **fields: Any) -> Json:
    return {"engine": "vllm", "weight_bytes": int((need_gib - 2) * GIB / 1.2)} | fields


def place(model: Json, *members: MemberView, own: Any = None, **fields: Any) -> list[Candidate]:
    job = parse_job({"model": model} | fields)
    return candidates(job, job.model, members, own)


def where(model: Json, *members: MemberView, **fields: Any) -> list[str]:
    """Each candidate as `main[0,1]+subordinate[0]`."""
    return [
        "+".join(f"{part.member}[{','.join(map(str, part.gpu_indexes))}]" for part in each.parts)
        for each in place(model, *members, **fields)
    ]


def why_not(model: Json, *members: MemberView, **fields: Any) -> str:
    job = parse_job({"model": model} | fields)
    assert candidates(job, job.model, members) == []
    return shortfall(job, job.model, members)
