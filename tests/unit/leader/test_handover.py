"""Narrow windows in which leadership, a name or a results sequence changes hands."""

from dataclasses import replace

from meshd.base.effects import Tick
from meshd.config.fleet import Timings
from meshd.leader import events
from meshd.leader.log.replay import JournalMessage, Replay
from meshd.member.core.events import Leave
from meshd.member.core.machine import MemberMachine
from meshd_protocol import codec
from meshd_protocol.journal import Entry, Record, Snapshotted
from meshd_protocol.messages import Incarnation
from meshd_protocol.subjects import Subjects
from tests.simulation.store import Stream
from tests.unit.leader.rig import Rig, offer


class HandoverRig(Rig):
    def elect_member(self, name):
        self.settings = replace(self.settings, me=self.members[name].me)
        self.elect()

    def start_namesake(self, name, start):
        """Another machine under the same name. The first one's items keep running."""
        self.members[name] = MemberMachine(
            Incarnation(name=name, id="other", start=start), offer(), Subjects(), Timings()
        )
        self.silent.discard(name)
        self.send(name, Tick())


def test_a_leader_deposed_before_it_heard_its_own_member_keeps_its_leases():
    rig = HandoverRig({"a": 1})
    job = rig.submit(count=1)
    rig.join("b")
    rig.silent.add("a")
    rig.elect_member("a")
    rig.elect_member("b")
    assert (rig.running("a"), rig.running("b")) == ([(job, 0)], [])


def test_a_restart_of_a_namesake_does_not_free_the_lost_members_no_overlap_items():
    rig = HandoverRig({"a": 1})
    job = rig.submit(count=1, no_overlap=True)
    rig.join("b")
    rig.silent.add("a")
    rig.advance(5)
    rig.start_namesake("a", start=1)
    rig.start_namesake("a", start=2)
    rig.advance(2)
    assert len(rig.runs) == 1
    rig.advance(15)
    assert [grant.lease.job for _, grant in rig.runs.values()] == [job, job]


def test_a_replay_from_a_snapshot_older_than_a_rollback_folds_the_reused_sequences():
    rig = Rig({"a": 1})
    rig.submit(count=5)
    for _ in range(5):
        rig.finish("a")
    job = rig.submit(count=2)
    state, seq = rig.leader.state, len(rig.journal)
    snapshot = state.ledger.snapshot()
    named = Snapshotted(name="s", chunks=1, journal_seq=seq, results_seq=5, submissions_seq=job)
    entry = Entry(epoch=state.epoch, records=[Record(at=5, clock=0, change=named)])
    rig.store.results = Stream()
    rig.elect()
    rig.finish("a")
    rig.finish("a")

    replay = Replay([JournalMessage(seq, "s", fenced=True, data=codec.encode(entry)), *rig.journal[seq:]])
    replay.restore(snapshot)
    start = replay.start_of_results()
    for at, batch in enumerate(rig.results[start:], start + 1):
        replay.fold(at, batch)
    replay.bid(state.settings.me, "next", above=0, journal_seq=len(rig.journal), results=2, submissions=job)
    assert list(replay.ledger.finished[job].settled) == [0, 1]


def test_an_expired_no_overlap_lease_does_not_displace_the_run_that_replaced_it():
    rig = Rig({"a": 1})
    rig.submit(count=1, no_overlap=True)
    rig.join("b")
    rig.silent.add("a")
    rig.advance(20)
    (expired,), (replacement,) = rig.grants("a"), rig.grants("b")
    rig.silent.clear()
    rig.advance(2)
    assert expired.lease.id in rig.stops
    assert replacement.lease.id not in rig.stops


def test_a_sequence_that_a_rollback_gives_out_again_is_not_taken_for_the_old_one():
    rig = Rig({"a": 1})
    rig.submit()
    rig.finish("a")
    rig.submit()
    rig.store.results = Stream()
    rig.elect()
    rig.advance(2)

    rig.slow = events.ResultRead | events.CatchUpResults
    rig.finish("a")
    rig.advance(2)

    assert not rig.runs


def test_a_leader_resigns_once_the_journal_holds_its_own_members_leaving():
    rig = HandoverRig({"a": 1, "b": 1})
    rig.elect_member("a")
    rig.send(None, events.Resign(within=1))
    assert rig.ending is None

    rig.send("a", Leave())

    assert rig.ending
    assert rig.outputs[-1].message.resigned
    assert codec.decode(Entry, rig.journal[-1].data).records[-1].change.kind == "lost"
