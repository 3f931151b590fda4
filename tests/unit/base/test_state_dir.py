import os

import pytest

from meshd.base.state_dir import STATE_VERSION, claim
from meshd_protocol.errors import MeshdError


def start_and_stop(folder):
    me, lock = claim(folder, "a")
    os.close(lock)
    return me


def test_a_restart_keeps_the_id_and_raises_the_counter(tmp_path):
    first, second, other = (start_and_stop(tmp_path / name) for name in ("one", "one", "other"))
    assert first.id == second.id != other.id
    assert (first.start, second.start) == (1, 2)


@pytest.mark.parametrize(
    ("text", "advice"),
    [("{", "remove it to join"), (f'{{"v": {STATE_VERSION + 1}, "id": "x", "start": 1}}', "upgrade it")],
)
def test_an_unreadable_identity_is_left_alone_and_the_error_says_what_to_do(tmp_path, text, advice):
    identity = tmp_path / "member.json"
    identity.write_text(text)
    with pytest.raises(MeshdError, match=advice):
        claim(tmp_path, "a")
    assert identity.read_text() == text
