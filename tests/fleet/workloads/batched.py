"""Functions that take and return lists."""

import os
import signal
import time

loads = []


def setup(value):
    loads.append(value)


def describe(inputs):
    """For each input: the size of its call, its runner, and every set-up that the runner has had."""
    return [[len(inputs), os.getpid(), loads] for _ in inputs]


def obey(inputs):
    if "raise" in inputs:
        raise ValueError("one of these is bad")
    if "crash" in inputs:
        os.kill(os.getpid(), signal.SIGKILL)
    if "hang" in inputs:
        time.sleep(600)
    return (object() if each == "unsendable" else each for each in inputs)


def first_only(inputs):
    return inputs[:1]


def text(inputs):
    return "x" * len(inputs)
