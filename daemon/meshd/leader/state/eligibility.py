"""Which members may run which jobs.

It keeps each job in its scheduling class, and each class's eligible members up to date. Beside a job's
needs, two things bar a member: its refusal of one job, and a mark, which says that a program fails there.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial

from meshd.leader.state.agenda import Agenda, Timer, Timers
from meshd.leader.state.entities import Member, OpenJob
from meshd.leader.state.jobs import JobTable
from meshd.leader.state.journal import Journal
from meshd.leader.state.members import MemberTable
from meshd.leader.state.people import PeopleTable
from meshd.scheduling.classes import MemberSizes, SchedulingClass, class_key, owner_of, with_memory
from meshd_protocol.job import JobDocument
from meshd_protocol.journal import Marked, Unmarked
from meshd_protocol.messages import Refusal

MARK_SECONDS = 300.0
_MAX_UNUSED_CLASSES = 16
# Beyond these, requests for memory are rounded.
_MAX_EXACT_CLASSES = 48


@dataclass(eq=False)
class EligibilityTable:
    _journal: Journal
    _agenda: Agenda
    _timers: Timers
    _members: MemberTable
    _jobs: JobTable
    _people: PeopleTable

    def __post_init__(self) -> None:
        self.classes: dict[Hashable, SchedulingClass] = {}
        # The keys of classes with no job, oldest first. A few are kept for the next job like the last.
        self._unused: dict[Hashable, None] = {}
        self._sizes = MemberSizes()
        # By program, the members that it is marked on.
        self.marked: dict[str, set[str]] = {}
        # The jobs and classes whose published picks are out of date.
        self._stale_jobs: dict[int, OpenJob] = {}
        self._stale_classes: dict[SchedulingClass, None] = {}
        for member in self._members.values():
            self.refresh(member)
            for mark in member.record.marks.values():
                self._unmark_later(member, mark)

    def refresh(self, member: Member) -> None:
        """Takes in any change to a member. Only one that can affect eligibility visits the classes."""
        before, was_joining = member.profile, member.name in self._members.joining
        if not self._members.update_profile(member):
            return
        profile = member.profile
        if profile.memory and self._sizes.add(profile.memory):
            self._round_down_to(profile.memory)
        if not (was_joining and member.name in self._members.joining):
            self._agenda.ask_for_dispatch([member.name])
            for each in self.classes.values():
                self._reconsider(each, member)
        for program in before.failed.keys() - profile.failed.keys():
            self.marked[program].remove(member.name)
            if not self.marked[program]:
                del self.marked[program]
        for program in sorted(profile.failed.keys() - before.failed.keys()):
            self.marked.setdefault(program, set()).add(member.name)
            for job in self._jobs.values():
                if not job.scheduling_class.marked and job.document.program_key == program:
                    self._reclassify(job)

    def forget(self, member: Member) -> None:
        """Drops all that is known of a member that is down."""
        for program in list(member.record.marks):
            self.unmark(member, program)
        for job in self._jobs.values():
            self.forget_refusal(job, member.name)
        for each in self.classes.values():
            each.forget(member.name)
            if each.jobs:
                self._stale_classes[each] = None

    def class_for(self, document: JobDocument) -> SchedulingClass:
        """The class of a job that no member has refused yet. The caller puts the job in it with `add`."""
        memory = document.needs.memory
        # On unified memory, `vram` comes on top, and the rounded sum might never fit.
        roundable = memory and not (document.model or document.needs.vram)
        if roundable and len(self.classes) - len(self._unused) >= _MAX_EXACT_CLASSES:
            memory = self._sizes.rounded(memory)
        return self._class(document, memory, {})

    def add(self, job: OpenJob) -> None:
        job.scheduling_class.jobs[job.id] = None
        self._unused.pop(job.scheduling_class.key, None)
        self._stale_jobs[job.id] = job
        self._agenda.ask_for_review(job)

    def remove(self, job: OpenJob) -> None:
        left = job.scheduling_class
        del left.jobs[job.id]
        self._stale_jobs.pop(job.id, None)
        if not left.jobs:
            self._stale_classes.pop(left, None)
            self._unused[left.key] = None
            if len(self._unused) > _MAX_UNUSED_CLASSES:
                oldest = next(iter(self._unused))
                del self._unused[oldest], self.classes[oldest]

    def refuse(self, job: OpenJob, member: str, refusal: Refusal) -> None:
        job.refusals[member] = refusal
        self._reclassify(job)

    def forget_refusal(self, job: OpenJob, member: str) -> None:
        """Gives the member another chance to start the job's program."""
        if self._jobs.is_open(job) and member in job.refusals:
            del job.refusals[member]
            self._reclassify(job)

    def on_limits_changed(self, owner: str) -> None:
        for job in self._jobs.values():
            if owner_of(job.document) == owner:
                self._reclassify(job)

    def drop_cwd(self, job: OpenJob) -> None:
        """Lets a job run without its `cwd`, on the members that could not enter it."""
        job.without_cwd = True
        job.refusals = {member: each for member, each in job.refusals.items() if not each.cwd}
        self._reclassify(job)

    def resize(self, job: OpenJob, memory: int) -> None:
        """Has the job wait for this much memory, in place of its document's."""
        self._move(job, self._class(job.document, memory, job.refusals))

    def mark(self, member: Member, job: OpenJob, why: str) -> None:
        """Keeps the job's program away from the member for a while."""
        program, until = job.document.program_key, self._journal.clock + MARK_SECONDS
        if program not in member.record.marks:
            self._journal.record(mark := Marked(member=member.name, program=program, why=why, until=until))
            where = {"job": job.id, "member": member.name}
            self._journal.log("warning", "member marked", **where, program=program, why=why)
            self._unmark_later(member, mark)
            self.refresh(member)

    def unmark(self, member: Member, program: str) -> None:
        if program in member.record.marks:
            self._journal.record(Unmarked(member=member.name, program=program))
            self.refresh(member)

    def take_stale_job(self, skip: set[int]) -> OpenJob | None:
        """The newest job whose picks are out of date."""
        while self._stale_classes and not self._stale_jobs:
            stale, _ = self._stale_classes.popitem()
            self._stale_jobs = {each: self._jobs[each] for each in stale.jobs if each not in skip}
        return self._stale_jobs.popitem()[1] if self._stale_jobs else None

    def _unmark_later(self, member: Member, mark: Marked) -> None:
        due, unmark = self._journal.local_time(mark.until), partial(self.unmark, member, mark.program)
        self._timers.set(due, unmark, Timer.MARK, member.name, mark.program)

    def _reclassify(self, job: OpenJob) -> None:
        """Moves a job whose refusals or limits have changed, or whose program is first marked."""
        document, old, new = job.document, job.scheduling_class, job.refusals
        marked, memory = self._is_marked(document), old.document.needs.memory
        key = class_key(document, memory, new, marked=marked, limited=self._is_limited(document))
        if key not in self.classes:
            self.classes[key] = old.variant(key, with_memory(document, memory), new, marked=marked)
            changed = {name for name in {*old.refusals, *new} if old.refusals.get(name) is not new.get(name)}
            for name in changed | self.marked.get(document.program_key, set()):
                self.classes[key].consider(self._members[name].profile)
        self._move(job, self.classes[key])

    def _class(self, document: JobDocument, memory: int, refusals: Mapping[str, Refusal]) -> SchedulingClass:
        marked = self._is_marked(document)
        key = class_key(document, memory, refusals, marked=marked, limited=self._is_limited(document))
        if key not in self.classes:
            new = SchedulingClass(key, with_memory(document, memory), marked, dict(refusals))
            self.classes[key] = new
            # One that is joining is considered when it has joined.
            for member in self._members.values():
                if member.name not in self._members.joining:
                    new.consider(member.profile)
        return self.classes[key]

    def _round_down_to(self, size: int) -> None:
        """Moves the jobs that fit a member of this new size, but were rounded up past it."""
        next_step = self._sizes.rounded(size + 1)
        affected = [each for each in self.classes.values() if size < each.document.needs.memory <= next_step]
        for rounded in affected:
            for job in [self._jobs[each] for each in rounded.jobs]:
                if job.document.needs.memory <= size:
                    self._move(job, self._class(job.document, size, job.refusals))

    def _move(self, job: OpenJob, to: SchedulingClass) -> None:
        if to is not job.scheduling_class:
            self._unused.pop(to.key, None)
            self.remove(job)
            job.scheduling_class = to
            self.add(job)
            self._agenda.ask_for_dispatch()

    def _is_limited(self, document: JobDocument) -> bool:
        return self._people.has_claim_limit(owner_of(document))

    def _is_marked(self, document: JobDocument) -> bool:
        return bool(document.program) or (bool(self.marked) and document.program_key in self.marked)

    def _reconsider(self, kind: SchedulingClass, member: Member) -> None:
        was_viable = kind.viable
        if kind.consider(member.profile) and kind.jobs:
            self._stale_classes[kind] = None
        # With nowhere to run, a job that was refused or marked may have to fail, or to get another chance.
        stranded = not was_viable and (kind.refusals or kind.document.program_key in self.marked)
        if was_viable != kind.viable or stranded:
            jobs = (self._jobs[each] for each in kind.jobs)
            self._agenda.ask_for_review(*(job for job in jobs if not self._jobs.adopting(job)))
