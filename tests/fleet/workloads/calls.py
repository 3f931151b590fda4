"""Functions for jobs to call."""

import os
import signal
import time


def square(number):
    return number * number


def same(value):
    return value


def zeros(size):
    return bytes(size)


def refuse_three(number):
    if number == 3:
        raise ValueError("three is not welcome")
    return number


def die_on_seven(number):
    if number == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    return number


def fatal_to_pack(_):
    """As when there is memory for a value, and none for its copy."""
    return type("Fatal", (), {"tolist": lambda _: os._exit(3)})()


def nap(seconds):
    time.sleep(seconds)
    return seconds


def paced(number):
    """Takes as long as the member's own configuration says."""
    time.sleep(float(os.environ["PACE"]))
    return number


def chatty(number):
    print("this is log, and no result")
    return number


def slept(units):
    """How long it really slept. A unit is a second, unless the member's own configuration says otherwise."""
    start = time.perf_counter()
    time.sleep(units * float(os.environ.get("PACE", 1)))
    return time.perf_counter() - start


def refuse_odd(number):
    if number % 2:
        raise ValueError("it is odd")
    return number


def assorted(kind):
    """Values that msgpack takes as they are, and then those that it does not."""
    plain = [(1, 2.5), {(1, 2): None}, "\udcff", bytearray(b"a"), memoryview(b"b"), signal.SIGINT]
    return [plain, [{3}, 2**70], os][kind]
