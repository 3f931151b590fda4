import pytest

from tests.fleet.harness import Sandbox
from tests.fleet.people.lab import Lab
from tests.fleet.secured.secured import SecuredFleet


@pytest.fixture(
    scope="module",
    params=[0, pytest.param(1, marks=pytest.mark.thorough), pytest.param(3, marks=pytest.mark.thorough)],
    ids=["embedded", "one server", "three servers"],
)
def any_lab(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    if not request.param:
        with Sandbox(folder) as sandbox:
            yield Lab.embedded(sandbox)
    else:
        with SecuredFleet(folder, request.param) as fleet:
            yield Lab(fleet.start(), fleet.daemon, fleet.login("member.toml"))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("lab")) as sandbox:
        yield Lab.embedded(sandbox)
