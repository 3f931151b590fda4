"""The process that sizes a model for a member. It reads a `SizingInput` and writes a `SizingResult`.

Its argument is the account whose rights it takes, as JSON.
"""

import json
import os
import sys

from meshd.guard.account import Account, switch_user
from meshd.serving.sizing import SizingInput, SizingResult, sized
from meshd_protocol import codec
from meshd_protocol.errors import ErrorCode, MeshdError


def _size(given: SizingInput) -> SizingResult:
    path = given.model.path or ""
    if not given.model.hub and not os.path.isabs(path):
        why = f"{path} is not absolute, and is not on the machine that submitted it; for the hub, write hf:"
        return SizingResult(why=why, absent=True)
    if not given.model.hub and not os.access(path, os.R_OK):
        why = f"{path} cannot be read" if os.path.exists(path) else f"{path} is missing"
        return SizingResult(why=why, absent=True)
    try:
        return SizingResult(model=sized(given.model, given.hub_token))
    except MeshdError as error:
        return SizingResult(why=error.message, absent=error.code == ErrorCode.UNAVAILABLE)


if __name__ == "__main__":
    if (account := json.loads(sys.argv[1])) and account["uid"] != os.getuid():
        switch_user(Account(**account))
    sys.stdout.buffer.write(codec.encode(_size(codec.decode(SizingInput, sys.stdin.buffer.read()))))
