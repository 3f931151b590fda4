import pytest

from meshd import Client


@pytest.fixture
def client(team):
    with Client(team.url) as connected:
        yield connected
