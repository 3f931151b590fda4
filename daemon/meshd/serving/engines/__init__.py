"""Starting a model's engine with arguments that match its claim."""

from collections.abc import Sequence

from meshd.config.member import RPC, Commands
from meshd.serving.engines import llama, vllm
from meshd.serving.engines.command import LOOPBACK, Command, Order
from meshd.serving.engines.health import ready
from meshd_protocol.claims import Peer
from meshd_protocol.errors import invalid
from meshd_protocol.placement import Candidate, ModelSpec

__all__ = ["Command", "launch", "ready"]


def launch(
    model: ModelSpec,
    placement: Candidate,
    rank: int,
    peers: Sequence[Peer],
    port: int,
    address: str | None,
    args: Sequence[str],
    engines: Commands,
    cpus: float = 1,
) -> Command:
    """The command of one part. It expects to see only its claimed devices, in the order of their indexes."""
    needed = RPC if rank and model.engine == "llama.cpp" else model.engine
    if needed not in engines:
        raise invalid(f'this member has no "{needed}" in [engines]')
    order = Order(model, placement, rank, peers, port, address or LOOPBACK, args, cpus)
    return (vllm.command if model.engine == "vllm" else llama.command)(order, engines)
