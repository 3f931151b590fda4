"""Builds the command that starts a model's engine on its claim, and asks whether the engine is ready."""

import asyncio
import re

from meshd.config.member import RPC, Commands
from meshd.serving.engines import llama, vllm
from meshd.serving.engines.command import EngineCommand, EngineParams
from meshd_protocol.errors import invalid
from meshd_protocol.hosts import endpoint

__all__ = ["EngineCommand", "EngineParams", "build_command", "is_healthy"]

_COMMANDS = {"llama.cpp": llama.command, "vllm": vllm.command}


def build_command(params: EngineParams, engines: Commands) -> EngineCommand:
    """The command of one part of a model. It expects to see only its claimed devices, in index order."""
    engine = params.model.engine
    if (needed := RPC if params.rank and engine == "llama.cpp" else engine) not in engines:
        raise invalid(f'this member has no "{needed}" in [engines]')
    return _COMMANDS[engine](params, engines)


async def is_healthy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
    """Whether the engine on this connection can answer. Ask only the main, not a subordinate.

    An open port does not say: llama-server opens it, then loads the model. Both engines give a server error
    for `/health` while they cannot serve, and ask for no key there.
    """
    host = endpoint(*writer.get_extra_info("peername")[:2])
    writer.write(f"GET /health HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n".encode())
    status = await reader.readline()
    # Hanging up in the middle of the answer would put an error in the engine's log.
    await reader.read(4096)
    return bool(re.match(rb"HTTP/1\.[01] [1-4]", status))
