"""Which jobs share a function's runner, and what ends the sharing."""

from uuid import uuid4

import pytest

from meshd import Client

# Each call gives its runner's process id, and the version of its code.
WORK = """
import os
def setup(value): pass
def call(_):
    import helper
    return os.getpid(), helper.VERSION
"""


@pytest.fixture(autouse=True)
def _work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work.py").write_text(WORK)
    (tmp_path / "helper.py").write_text("VERSION = 1")


@pytest.fixture
def client(solo):
    with Client(solo.url) as connected:
        yield connected


def call(client, **fields):
    (record,) = client.submit(function="work:call", attempts=1, **fields).results()
    assert (record["ok"], record["attempt"]) == (True, 1)
    return record["value"]


def test_a_clients_jobs_share_a_runner_and_another_clients_do_not(solo, client):
    assert call(client) == call(client) == next(client.map("work:call", [0]))
    with Client(solo.url) as other:
        assert call(other) != call(client)


def test_jobs_with_a_setup_share_a_runner_only_when_they_ask_to(client):
    assert call(client, setup="model") != call(client, setup="model")
    shared = {"setup": "model", "runner_key": uuid4().hex}
    assert call(client, **shared) == call(client, **shared) != call(client, **shared | {"setup": "other"})


def test_a_module_edited_between_jobs_is_imported_anew(client, tmp_path):
    assert call(client)[1] == 1
    (tmp_path / "helper.py").write_text("VERSION = 22")
    assert call(client)[1] == 22


def test_a_module_edited_just_after_its_import_is_imported_anew(client, tmp_path):
    # File times come from a coarse clock, so it writes until they show it.
    (tmp_path / "helper.py").write_text(
        "import os, time; VERSION, began = 1, time.time_ns()\n"
        "while os.stat(__file__).st_ctime_ns < began: open(__file__, 'w').write('VERSION = 22')"
    )
    assert [call(client)[1], call(client)[1]] == [1, 22]


def test_a_module_that_a_library_generates_does_not_end_the_sharing(client, tmp_path):
    (tmp_path / "helper.py").write_text(
        "import os, sys, time; VERSION, began = 1, time.time_ns()\n"
        "os.mkdir('cache'); sys.path.append(os.path.abspath('cache')); open('cache/made.py', 'w')\n"
        "while os.stat('cache/made.py').st_ctime_ns < began: os.utime('cache/made.py')\n"
        "import made"
    )
    assert call(client) == call(client)


def test_a_retry_starts_a_new_runner(client, tmp_path):
    (tmp_path / "work.py").write_text("import os\nfound = os.path.exists('data')\ndef call(_): assert found")
    job = client.submit(function="work:call", attempts=1)
    assert job.wait().failed == 1
    (tmp_path / "data").touch()
    assert job.retry().wait().succeeded == 1
