import pytest

from meshd.leader.log.replay import JournalMessage, Replay, UnreadableStoreError
from meshd_protocol import codec
from meshd_protocol.journal import STORE_VERSION
from tests.unit.leader.rig import Rig


@pytest.fixture
def rig():
    rig = Rig({"a": 1, "b": 1})
    rig.submit(count=0, key="k")
    rig.submit(key="k")
    rig.submit(count=5)
    rig.finish("a", ok=False)
    rig.finish("b")
    rig.ask("cordon", member="b")
    return rig


def test_a_snapshot_restores_the_ledger_with_its_indexes(rig):
    live = rig.leader.state.ledger
    rig.snapshot()
    rig.elect()
    restored = rig.leader.state.ledger
    assert restored.job(3).model_dump() == live.job(3).model_dump()
    assert restored.ended() == live.ended()
    assert (restored.keys, restored.aliases) == ({"k": 1}, {2: 1})


def test_a_replay_rebuilds_the_live_ledger_and_skips_what_was_not_fenced(rig):
    stray = JournalMessage(len(rig.journal) + 1, "", fenced=False, data=b"noise")
    replay = Replay([*rig.journal, stray])
    for seq, batch in enumerate(rig.results, 1):
        replay.fold(seq, batch)
    replay.bid(rig.leader.state.settings.me, "next", above=0, journal_seq=stray.seq, results=2, submissions=3)
    assert replay.ledger.snapshot() == rig.leader.state.ledger.snapshot()
    assert replay.skipped == [stray.seq]


@pytest.mark.parametrize(
    ("data", "cause"), [(codec.pack({"v": STORE_VERSION + 1}), "upgrade it"), (b"noise", "cannot be read")]
)
def test_a_daemon_that_cannot_read_a_fenced_entry_does_not_lead(data, cause):
    with pytest.raises(UnreadableStoreError, match=cause):
        Replay([JournalMessage(1, "e-1", fenced=True, data=data)])
