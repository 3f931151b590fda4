"""A model to serve, and the places that it could go."""

from typing import Literal

from pydantic import Field, StrictBool

from meshd_protocol.models import Count, Wire, Written
from meshd_protocol.units import Size


class ModelSpec(Written):
    engine: Literal["llama.cpp", "vllm"]
    path: str | None = None
    context: Count | None = None
    cpu_offload: StrictBool = False
    distributed: StrictBool = False
    utilization: float = Field(0.9, gt=0, le=1)

    layers: Count | None = None
    layer_bytes: Size | None = None
    kv_bytes_per_layer: Size | None = None
    output_bytes: Size | None = None
    device_overhead: Size | None = None
    ram: Size | None = None

    weight_bytes: Size | None = None
    heads: Count | None = None
    vocabulary: Count | None = None

    @property
    def sized(self) -> bool:
        return (self.weight_bytes if self.engine == "vllm" else self.layer_bytes) is not None


class Candidate(Wire):
    """One way to place a model. `vram` and `ram` are what this member alone would claim."""

    member: str
    address: str | None = None
    backend: str
    gpu_indexes: list[int] = []
    gpu_addresses: list[str] = []
    total_gpus: Count = 0
    vram: dict[int, Count] = {}
    ram: Count = 0
    offload_layers: Count | None = None
    tensor_split: list[Count] = []
    unified: bool = False
    score: float = 0
    subordinates: list["Candidate"] = []
