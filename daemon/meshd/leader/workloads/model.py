"""Models: services whose claims follow from the model's size.

A member first reads the size from the model's files. `serving/placement` then chooses members and devices.
"""

from collections.abc import Iterable, Mapping
from functools import partial

from meshd.base.effects import Publish
from meshd.leader.state.agenda import Timer
from meshd.leader.state.entities import Member, OpenJob
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.workloads.gang import has_free_port, has_passing_port
from meshd.leader.workloads.placer import Placement, Placer, Target, passing_slots
from meshd.leader.workloads.service import ServiceWorkload
from meshd.scheduling.capacity import Capacity
from meshd.scheduling.filter import TEMPORARY, has_engine, rejections
from meshd.scheduling.picks import grouped, shortfall_of
from meshd.scheduling.score import natural
from meshd.serving import placement
from meshd_protocol.fleet import MemberView
from meshd_protocol.messages import Sized, SizeRequest
from meshd_protocol.placement import Candidate
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.resources import Claim, DeviceClaim

_SIZING_SECONDS = 10.0
_WAITING_SECONDS = 1.0
_MAX_SHOWN = 20
# Placing a model is a pass over the fleet, so it is rationed after a failure, and in a large fleet.
_SMALL_FLEET = 32
_SEARCH_SECONDS_A_MEMBER = 0.002


class ModelWorkload(ServiceWorkload):
    def __init__(self, state: LeaderState, job: OpenJob) -> None:
        super().__init__(state, job)
        assert job.document.model is not None
        self._model = job.document.model
        # The members that have been asked for its size.
        self._asked: set[str] = set()

    @property
    def leasable(self) -> Ranges:
        return super().leasable if self._model.sized else NOTHING

    @property
    def fits_one_member(self) -> bool:
        return False

    @property
    def places_itself(self) -> bool:
        return True

    def placement_within(self, free: Mapping[str, Capacity]) -> list[Placement]:
        usable = {name: each for name, each in free.items() if has_passing_port(self.state.members[name])}
        found = self._place(usable)
        return found[1] if found else []

    def grant_slot(self, placer: Placer) -> list[Member]:
        state, job, kind, item = self.state, self.job, self.job.scheduling_class, self.leasable.first
        found = None
        if state.now >= kind.search_at:
            members, shunned = [state.members[name] for name in job.eligible], self._shunned(item)
            usable = (each for each in members if not each.orphans and has_free_port(each))
            free = {each.name: state.queue.capacity_for(job, each) for each in usable}
            if not shunned.isdisjoint(free):
                found = self._place({name: each for name, each in free.items() if name not in shunned})
            found = found or self._place(free)
            if found is None or len(members) > _SMALL_FLEET:
                kind.search_at = state.now + _SEARCH_SECONDS_A_MEMBER * len(members)
                if found:
                    state.timers.set(kind.search_at, state.agenda.ask_for_reservations, Timer.RESERVE, job.id)
        if found is None:
            placer.give_up(job)
            return []
        candidate, by_rank = found
        return self._grant_parts(placer, item, by_rank, {"model": self._model, "placement": candidate})

    def reservation_targets(self, members: Iterable[Member]) -> list[Target]:
        free = {each.name: each.capacity_without(passing_slots(each, self.job)) for each in members}
        return [Target(each.member, each.claim) for each in self.placement_within(free)]

    def on_unqueued(self) -> None:
        """Asks for the model's size. One member at a time, since the file may be on a slow shared disk."""
        state, job = self.state, self.job
        # A job that it comes after may be the one that makes the file.
        if self._model.sized or job.blockers or job.record.idle or state.timers.is_set(Timer.SIZING, job.id):
            return
        review = partial(state.agenda.ask_for_review, job)
        if mains := {name for name in job.eligible if self._may_be_main(state.members[name])}:
            if mains <= self._asked:
                self._asked.clear()
            self._asked.add(name := min(mains - self._asked))
            request = SizeRequest(
                job=job.id,
                token=job.token,
                model=self._model,
                person=job.document.person,
                hub_token=job.document.hub_token,
            )
            state.journal.emit(Publish(state.settings.subjects.member("size", name), request))
            state.timers.set(state.now + _SIZING_SECONDS, review, Timer.SIZING, job.id)
        elif job.eligible:
            # Nothing else reviews the job when a member that could be asked joins those that cannot.
            state.timers.set(state.now + _WAITING_SECONDS, review, Timer.SIZING, job.id)

    def on_sized(self, sized: Sized) -> None:
        if self._model.sized or sized.member.name not in self._asked:
            return
        if sized.model and sized.model.sized:
            self._model = sized.model
        elif sized.refusal:
            self.state.eligibility.refuse(self.job, sized.member.name, sized.refusal)
        else:
            return
        self.state.timers.cancel(Timer.SIZING, self.job.id)
        self.state.agenda.ask_for_review(self.job)

    def on_end(self) -> None:
        super().on_end()
        self.state.timers.cancel(Timer.SIZING, self.job.id)

    def failure(self) -> str | None:
        """Fails the job if no member can be the main. Those that lack the file are only subordinates."""
        job, members = self.job, self.state.members
        refused = job.refusals and job.pending and not job.leases and job.scheduling_class.viable
        if refused and members.all_reported and not any(map(self._may_be_main, members.up.values())):
            reasons = {name: refusal.why for name, refusal in job.refusals.items()}
            return super().failure() or shortfall_of(grouped(reasons))
        return super().failure()

    def obstacle(self) -> str | None:
        job, members = self.job, self.state.members
        if (reason := super().obstacle()) or not (job.pending and members and members.all_reported):
            return reason
        if not any(self._may_be_main(members[name]) for name in job.eligible):
            return "no member can run it: those that are eligible can only be subordinates"
        if not self._model.sized:
            return "a member is reading the model's size"
        views = self._views({name: members[name].capacity for name in job.eligible})
        if placement.candidates(job.document, self._model, views, limit=1):
            return None
        return placement.shortfall(job.document, self._model, views)

    def candidates(self) -> list[Candidate]:
        free = {name: self.state.members[name].capacity for name in self.job.eligible}
        return self._candidates(free, _MAX_SHOWN)

    def _place(self, free: Mapping[str, Capacity]) -> tuple[Candidate, list[Placement]] | None:
        """Finds the best candidate among the members in `free`, and turns it into claims, by rank."""
        for candidate in self._candidates(free, 1):
            members = self.state.members
            parts = [Placement(members[each.member], self._claim(each)) for each in candidate.parts]
            if all(free[each.member.name].admits(each.claim, each.member.profile.devices) for each in parts):
                return candidate, parts
        return None

    def _candidates(self, free: Mapping[str, Capacity], limit: int) -> list[Candidate]:
        """Ranks placements on the idle members if it fits there, and else on all."""
        if not self._model.sized:
            return []
        job = self.job
        own: dict[str, list[list[str]]] = {}
        for name in job.slots:
            claims = (slot.claim for slot in self.state.members[name].slots.values() if slot.job is job)
            own[name] = [[each.key for each in claim.devices] for claim in claims]
        views = self._views(free)
        idle = [view for view in views if not view.busy]
        found = placement.candidates(job.document, self._model, idle, own, limit=limit)
        if found or len(idle) == len(views):
            return found
        return placement.candidates(job.document, self._model, views, own, limit=limit)

    def _views(self, free: Mapping[str, Capacity]) -> list[MemberView]:
        """The members as placement sees them. One that lacks the file has no engine for this job."""
        views = (self.state.members[name].view_with_claims(free[name]) for name in sorted(free, key=natural))
        refused = self.job.refusals
        return [each.model_copy(update={"engines": []}) if each.name in refused else each for each in views]

    def _may_be_main(self, member: Member) -> bool:
        document = self.job.document
        causes = {each.cause for each in rejections(document, member.profile)}
        refused = member.name in self.job.refusals
        return not refused and has_engine(document, member.profile) and causes <= TEMPORARY

    def _claim(self, part: Candidate) -> Claim:
        backend, vram = part.backend, part.vram
        devices = [DeviceClaim(backend=backend, index=at, memory=vram[at]) for at in part.gpu_indexes]
        return Claim(millicpus=self.job.document.needs.millicpus, memory=part.ram, devices=devices)
