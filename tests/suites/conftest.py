import pytest

from tests.fleet.harness import Fleet


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """A fleet with as many slots as the outside suites take for granted."""
    with Fleet(tmp_path_factory.mktemp("roomy")) as fleet:
        fleet.start("a", cpus=8)
        yield fleet


def pytest_configure(config):
    for name in ("thread_unsafe", "no_cover"):
        config.addinivalue_line("markers", f"{name}: one of joblib's own")
