"""A runner's entry point: `python start.py CHANNEL_FD SHARED_MEMORY_FD`."""

import os
import sys


def _start() -> None:
    # Under a private name, and off the path, so that no module here can shadow one of the user's.
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)]
    package = type(sys)("_meshd_runner")
    package.__path__ = [folder]
    sys.modules[package.__name__] = package
    descriptors = [int(argument) for argument in sys.argv[1:]]
    del sys.argv[1:]
    __import__("_meshd_runner.loop").loop.serve(*descriptors)


if __name__ == "__main__":
    _start()
