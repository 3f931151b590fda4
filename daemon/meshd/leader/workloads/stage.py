"""A later stage of a pipeline: a batch job each of whose items follows the same item of another job.

An item goes to the member that made its files. Another member takes it only when it could not run the
earlier stages instead, so the files seldom travel and no slot stands idle.
"""

from meshd.leader.state.entities import Member
from meshd.leader.workloads.base import Work
from meshd.leader.workloads.batch import BatchWorkload
from meshd.leader.workloads.placer import Placer
from meshd.scheduling.capacity import claim_for
from meshd_protocol.ranges import NOTHING, Ranges


class StageWorkload(BatchWorkload):
    _moves_files = False

    def grant_slot(self, placer: Placer) -> list[Member]:
        """Every member that has room gets its own items, before any gets another's."""
        if (members := super().grant_slot(placer)) or self.job.scheduling_class in placer.full:
            return members
        self._moves_files = True
        members = super().grant_slot(placer)
        self._moves_files = False
        return members

    def has_work_for(self, member: Member) -> bool:
        return bool(self._untried()) or super().has_work_for(member)

    def _first_run(self, member: Member, untried: Ranges) -> Work | None:
        earlier = self.state.ledger.earlier_stage(self.job.record)
        holders = earlier.holders if earlier else {}
        if own := untried & holders.get(member.name, NOTHING):
            return Work(own)
        held = (untried & items for name, items in holders.items() if name in self.job.eligible)
        if anyones := untried - Ranges.union(held):
            return Work(anyones)
        takes = untried and self._moves_files and not self._has_earlier_work_for(member)
        return Work(untried) if takes else None

    def _has_earlier_work_for(self, member: Member) -> bool:
        job = self.job
        while earlier := self.state.jobs.find(*job.record.earlier_stage or (0, "")):
            job = earlier
            waits = job.entry and member.name in job.eligible and not job.record.retries
            if waits and claim_for(job.scheduling_class.document, member.view, member.capacity):
                return True
        return False
