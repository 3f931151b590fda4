"""The `[engines]` table: for each engine that this member offers, the command that starts it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, get_args

from pydantic import AfterValidator

from meshd_protocol.command_text import Argv
from meshd_protocol.models import refuse_unknown
from meshd_protocol.placement import Engine

# llama.cpp's RPC has no authentication, so naming its server is how a member opts in.
RPC = "llama.cpp-rpc"

Commands = Mapping[str, Sequence[str]]


def _check(engines: dict[str, list[str]]) -> dict[str, list[str]]:
    refuse_unknown(engines, (*get_args(Engine), RPC))
    return engines


EngineSettings = Annotated[dict[str, Argv], AfterValidator(_check)]


def offered(engines: Commands) -> list[str]:
    return sorted(engines.keys() - {RPC})


def serves_rpc(engines: Commands) -> bool:
    return RPC in engines
