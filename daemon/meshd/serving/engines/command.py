"""What an engine is told, and what it takes to start it."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshd_protocol.claims import Peer
from meshd_protocol.placement import Candidate, ModelSpec

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Order:
    model: ModelSpec
    placement: Candidate
    rank: int
    # Every part by rank, when there are subordinates.
    peers: Sequence[Peer]
    port: int
    address: str
    args: Sequence[str]
    cpus: float


@dataclass(frozen=True)
class Command:
    argv: list[str]
    # Defaults: the job's own `env` goes over them.
    env: dict[str, str]
    # What has to exist on this member.
    paths: list[str]


def local_paths(model: ModelSpec) -> list[str]:
    """Anything but an absolute path is for the engine to make sense of, such as a name on a model hub."""
    return [model.path] if model.path and model.path.startswith("/") else []
