from collections.abc import Iterator

import pytest

from tests.fleet.secured.secured import SecuredFleet


@pytest.fixture(
    scope="session",
    params=[1, pytest.param(3, marks=pytest.mark.thorough)],
    ids=["one server", "three servers"],
)
def secured(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[SecuredFleet]:
    with SecuredFleet(tmp_path_factory.mktemp("secured"), request.param) as fleet:
        yield fleet.start()
