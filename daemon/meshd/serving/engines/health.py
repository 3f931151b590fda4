"""Whether an engine can answer. An open port does not say: llama-server opens it, then loads the model."""

import asyncio
import re

_PATIENCE_SECONDS = 2


async def ready(address: str, port: int) -> bool:
    """Both engines give a server error for `/health` while they cannot serve. Ask only the main."""
    host = f"[{address}]" if ":" in address else address
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            reader, writer = await asyncio.open_connection(address, port)
            try:
                writer.write(
                    f"GET /health HTTP/1.1\r\nHost: {host}:{port}\r\nConnection: close\r\n\r\n".encode()
                )
                status = await reader.readline()
                # Hanging up in the middle of the answer would put an error in the engine's log.
                await reader.read(4096)
            finally:
                writer.close()
    except (OSError, ValueError):
        return False
    return bool(re.match(rb"HTTP/1\.[01] [1-4]", status))
