"""Narrow windows in which leadership, or a name, changes hands."""

from dataclasses import replace

from meshd.member.events import Tick
from meshd.member.machine import Member
from meshd.timings import Timings
from meshd_protocol.messages import Incarnation
from meshd_protocol.subjects import Subjects
from tests.unit.leader.rig import Rig, offer


class HandoverRig(Rig):
    def elect_member(self, name):
        self._setting = replace(self._setting, me=self.members[name].me)
        self.elect()

    def start_namesake(self, name, start):
        """Another machine under the same name. The first one's items keep running."""
        self.members[name] = Member(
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
