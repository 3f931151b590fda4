"""Builds the command that starts a model's engine on its claim, and asks whether the engine is ready."""

import asyncio
import re

from meshd.config.member import RPC, Commands
from meshd.serving.engines import llama, vllm
from meshd.serving.engines.command import EngineCommand, EngineParams
from meshd_protocol.errors import invalid

__all__ = ["EngineCommand", "EngineParams", "build_command", "ready"]

_HEALTH_TIMEOUT_SECONDS = 2
_COMMANDS = {"llama.cpp": llama.command, "vllm": vllm.command}


def build_command(params: EngineParams, engines: Commands) -> EngineCommand:
    """The command of one part of a model. It expects to see only its claimed devices, in index order."""
    engine = params.model.engine
    if (needed := RPC if params.rank and engine == "llama.cpp" else engine) not in engines:
        raise invalid(f'this member has no "{needed}" in [engines]')
    return _COMMANDS[engine](params, engines)


async def ready(address: str, port: int) -> bool:
    """Whether an engine can answer. Ask only the main, not a subordinate.

    An open port does not say: llama-server opens it, then loads the model. Both engines give a server error
    for `/health` while they cannot serve.
    """
    host = f"[{address}]" if ":" in address else address
    try:
        async with asyncio.timeout(_HEALTH_TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection(address, port)
            try:
                request = f"GET /health HTTP/1.1\r\nHost: {host}:{port}\r\nConnection: close\r\n\r\n"
                writer.write(request.encode())
                status = await reader.readline()
                # Hanging up in the middle of the answer would put an error in the engine's log.
                await reader.read(4096)
            finally:
                writer.close()
    except (OSError, ValueError):
        return False
    return bool(re.match(rb"HTTP/1\.[01] [1-4]", status))
