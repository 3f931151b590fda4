"""The process that sizes a model for a member. It reads a `ModelSpec` and writes a `Finding`."""

import os
import sys

from meshd.serving.sizing import sized
from meshd.serving.sizing.finding import Finding
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.placement import ModelSpec


def _examine(model: ModelSpec) -> Finding:
    path = model.path or ""
    if not os.path.isabs(path):
        return Finding(
            why=f"{path} is not absolute, and is not on the machine that submitted it", absent=True
        )
    if not os.access(path, os.R_OK):
        return Finding(
            why=f"{path} {'cannot be read' if os.path.exists(path) else 'is missing'}", absent=True
        )
    try:
        return Finding(model=sized(model))
    except MeshdError as error:
        return Finding(why=error.message)


if __name__ == "__main__":
    sys.stdout.buffer.write(codec.encode(_examine(codec.decode(ModelSpec, sys.stdin.buffer.read()))))
