"""The process that sizes a model for a member. It reads a `ModelSpec` and writes a `SizingResult`.

Its argument is the account whose rights it takes, as JSON.
"""

import json
import os
import sys

from meshd.guard.account import Account, switch_user
from meshd.serving.sizing import SizingResult, sized
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.placement import ModelSpec


def _size(model: ModelSpec) -> SizingResult:
    path = model.path or ""
    if not os.path.isabs(path):
        why = f"{path} is not absolute, and is not on the machine that submitted it"
        return SizingResult(why=why, absent=True)
    if not os.access(path, os.R_OK):
        why = f"{path} cannot be read" if os.path.exists(path) else f"{path} is missing"
        return SizingResult(why=why, absent=True)
    try:
        return SizingResult(model=sized(model))
    except MeshdError as error:
        return SizingResult(why=error.message)


if __name__ == "__main__":
    if (account := json.loads(sys.argv[1])) and account["uid"] != os.getuid():
        switch_user(Account(**account))
    sys.stdout.buffer.write(codec.encode(_size(codec.decode(ModelSpec, sys.stdin.buffer.read()))))
