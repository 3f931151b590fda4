from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from tests.conftest import STARTED
from tests.field.site import Site, enter_namespaces


@pytest.fixture(scope="session", autouse=True)
def _own_namespaces() -> None:
    enter_namespaces()


@pytest.fixture
def make_site(request: pytest.FixtureRequest, tmp_path_factory) -> Iterator[Callable[..., Site]]:
    """Takes `Site`'s options and gives a running bus with no daemons yet."""
    with ExitStack() as stack:

        def make(**options: Any) -> Site:
            request.node.stash[STARTED] = [site := Site(tmp_path_factory.mktemp("site"), **options)]
            return stack.enter_context(site)

        yield make
