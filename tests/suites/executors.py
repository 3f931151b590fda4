"""CPython's tests of an executor, against a fleet's. They are imported from Debian's package."""

import unittest

import pytest
import test_concurrent_futures as cpython

from meshd import Client

_BY_NAME = "It builds a pool by name from `concurrent.futures`, in another interpreter."


class OnFleet(unittest.TestCase):
    worker_count = 5

    @pytest.fixture(autouse=True)
    def _executor(self, roomy):
        with Client(roomy.url) as client:
            self.executor_type = client.executor
            with client.executor(self.worker_count) as self.executor:
                yield


class TestExecutor(cpython.ExecutorTest, OnFleet):
    pass


class TestWait(cpython.WaitTests, OnFleet):
    pass


class TestAsCompleted(cpython.AsCompletedTests, OnFleet):
    pass


class TestShutdown(cpython.ExecutorShutdownTest, OnFleet):
    test_interpreter_shutdown = test_submit_after_interpreter_shutdown = test_hang_gh83386 = unittest.skip(
        _BY_NAME
    )(lambda _: None)
