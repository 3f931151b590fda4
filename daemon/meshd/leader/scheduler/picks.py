"""Publishes a job's picks when it is admitted, and when a member's eligibility for it changes.

They cost a pass over the members, so they have a budget. Beyond it they wait, the newest job first.
"""

from collections.abc import Mapping

from meshd.base.effects import Publish
from meshd.leader.state.leader_state import LeaderState
from meshd.scheduling.picks import pick
from meshd_protocol.fleet import Pick
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Picks, Refusal

# Each is about 300 bytes, and they go out in one message.
_MAX_PICKS = 2000
_PICKS_A_SECOND = 200
_BURST_SECONDS = 4.0


def picks_for(state: LeaderState, document: JobDocument, refusals: Mapping[str, Refusal]) -> list[Pick]:
    return pick(document, (member.view for member in state.members.values()), refusals)[:_MAX_PICKS]


class PickPublisher:
    def __init__(self, state: LeaderState) -> None:
        self._state = state
        # When the picks that have been published so far are paid for.
        self._paid_at = 0.0

    def publish(self) -> None:
        state, published = self._state, set[int]()
        # During adoption every member is still joining, which says nothing about any job.
        while not state.members.awaited and self._paid_at <= state.now + _BURST_SECONDS:
            if not (job := state.eligibility.take_stale_job(published)):
                return
            published.add(job.id)
            self._paid_at = max(self._paid_at, state.now) + len(state.members) / _PICKS_A_SECOND
            picks = Picks(job=job.id, epoch=state.epoch, picks=picks_for(state, job.document, job.refusals))
            state.journal.emit(Publish(state.settings.subjects.picks(job.id), picks))
