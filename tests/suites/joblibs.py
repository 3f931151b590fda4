"""joblib's tests that take a backend, against a fleet's. They are imported from its wheel."""

import inspect

import joblib
import pytest
from joblib.test import test_parallel as suite

from meshd import Client

BACKEND = "meshd"
_BACKEND_ARGUMENTS = ("backend", "parent_backend", "child_backend", "outer_backend", "inner_backend")
_MANAGER = "Only child processes can log in to its `multiprocessing.Manager`."
_SCRIPT = "It runs a script that has no client."
_MEMMAP = "Arrays do not travel as `np.memmap` files, which other machines could not open."
CANNOT_APPLY = {
    "test_dispatch_multiprocessing": _MANAGER,
    "test_initializer_context": _MANAGER,
    "test_initializer_parallel": _MANAGER,
    "test_parallel_with_interactively_defined_functions": _SCRIPT,
    "test_parallel_with_unpicklable_functions_in_args": _SCRIPT,
    "test_auto_memmap_on_arrays_from_generator": _MEMMAP,
    "test_memmapping_leaks": _MEMMAP,
}


@pytest.fixture(autouse=True)
def _registered(roomy, monkeypatch):
    with Client(roomy.url) as client:

        class MeshdBackend(type(client.joblib_backend())):
            """The suite makes backends from a class, with no client at hand."""

            def __init__(self, **_):
                vars(self).update(vars(client.joblib_backend()))

        monkeypatch.setitem(joblib.parallel.BACKENDS, BACKEND, MeshdBackend)
        yield


def _for_the_fleet(test):
    """Gives a test's outermost backend parameter one value, and keeps its other marks."""

    def changed(mark):
        if mark.name != "parametrize" or mark.args[0] not in _BACKEND_ARGUMENTS:
            return mark
        inner = mark.args[0] in ("child_backend", "inner_backend")
        return mark if inner else pytest.mark.parametrize(mark.args[0], [BACKEND]).mark

    test.pytestmark = list(map(changed, test.pytestmark))
    why = CANNOT_APPLY.get(test.__name__)
    return pytest.mark.skip(why)(test) if why else test


globals().update(
    (name, _for_the_fleet(test))
    for name, test in inspect.getmembers(suite, inspect.isfunction)
    if any(mark.args and mark.args[0] in _BACKEND_ARGUMENTS for mark in getattr(test, "pytestmark", ()))
)
