"""Programs that print. Run as a script, this is a resident program."""

import io
import json
import os
import signal
import sys
import time
from pathlib import Path


def setup(value):
    print("setting up")


def tells(number):
    print(f"out {number}", end="")
    print(f"err {number}", file=sys.stderr)
    return number


def redirects(path):
    sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
    with open(path, "w") as file:
        os.dup2(file.fileno(), 1)
    print("for the file")


def lingers(folder):
    """It takes TERM for a request to wrap up, and returns what it has."""
    stopped = []
    signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
    print("working")
    os.write(2, b"from C\n")
    while not Path(folder, "open").exists():
        if stopped:
            print("wrapping up")
            return "half done"
        time.sleep(0.02)
    return "done"


def crashes_on_five(numbers):
    if 5 in numbers:
        print("last words", file=sys.stderr)
        os.kill(os.getpid(), signal.SIGKILL)
    return numbers


if __name__ == "__main__":
    # More than a pipe holds, before it reads anything.
    sys.stderr.write("." * 200_000 * bool(sys.argv[1:]))
    input()
    for item in map(json.loads, sys.stdin):
        if isinstance(item["input"], str):
            value = lingers(item["input"])
        else:
            value = tells(item["input"])
            print()
        print(json.dumps({"index": item["index"], "value": value}), flush=True)
