"""What each engine's `command` function takes and returns."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshd_protocol.placement import Candidate, ModelSpec
from meshd_protocol.resources import Peer


@dataclass(frozen=True)
class EngineParams:
    """One part of a placed model, and where it is to listen."""

    model: ModelSpec
    placement: Candidate
    rank: int
    # Every part by rank, when there are subordinates.
    peers: Sequence[Peer]
    port: int
    # An IP address.
    address: str
    args: Sequence[str]
    cpus: float
    # What callers name the model.
    name: str = "model"
    # The claimed devices' numbers in a Vulkan build of llama.cpp, where the member has one.
    vulkan: Sequence[int] = ()


@dataclass(frozen=True)
class EngineCommand:
    argv: list[str]
    # Defaults: the job's own `env` goes over them.
    env: dict[str, str]
    # What has to exist on this member.
    paths: list[str]
    # It cannot read UUIDs in `CUDA_VISIBLE_DEVICES`.
    cuda_indexes: bool = False


def local_paths(model: ModelSpec) -> list[str]:
    """The model's path, if absolute. Any other, such as a name on a model hub, is left to the engine."""
    return [model.path] if model.path and model.path.startswith("/") else []
