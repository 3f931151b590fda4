"""Users: they submit, read results page by page from whoever leads, cancel and forget."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from meshd.leader.events import Asked, PagePlan, Reply, StoreSubmission, Submit
from meshd_protocol import api
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.ranges import NOTHING, Ranges
from tests.simulation.scripts import Script

_WAIT = 3.0


@dataclass(eq=False)
class Submission:
    """An acknowledged job, and what its reader has been told."""

    id: int
    script: Script
    cursor: Ranges = NOTHING
    # By item, the results sequence of its record. None for an item that hit the crash limit.
    places: dict[int, int | None] = field(default_factory=dict)
    succeeded: set[int] = field(default_factory=set)
    last_page: PagePlan | None = None
    retry_of: "Submission | None" = None


class Client:
    def __init__(self, world) -> None:
        self.scripts: dict[str, Script] = {}
        self.submissions: list[Submission] = []
        self.cancelled: set[str] = set()
        self.forgotten: set[str] = set()
        self.reading = True
        # Jobs whose journal and results no longer agree. An idempotency key can still lead to one.
        self.damaged: set[str] = set()
        self._world = world
        self._unacknowledged = 0
        self._tickets = itertools.count()
        self._asking: dict[int, Callable] = {}

    @property
    def all_acknowledged(self) -> bool:
        return not self._unacknowledged

    @property
    def satisfied(self) -> bool:
        return self.all_acknowledged and all(each.last_page for each in self.submissions)

    def submit_after_others(self, script: Script) -> None:
        world, name = self._world, script.document.name
        if name in self.scripts:
            script = self.scripts[name]
        elif "after" in world.faults.kinds and self.submissions:
            earlier = {each.id for each in world.random.choices(self.submissions, k=2)}
            after = {world.random.choice(("after", "after_any")): sorted(earlier)}
            script = replace(script, document=script.document.model_copy(update=after))
        self.submit(script)

    def submit(self, script: Script) -> None:
        world, era = self._world, self._world.era
        self.scripts[script.document.name] = script
        self._unacknowledged += 1

        def answered(seq: int | None) -> None:
            self._unacknowledged -= 1
            if seq is None or era != world.era:
                self.submit(script)
            elif self.reading and script.document.name not in self.damaged:
                self._follow(Submission(seq, script))

        def accepted(answer: dict | MeshdError) -> None:
            if isinstance(answer, MeshdError) and answer.code != ErrorCode.UNAVAILABLE:
                self._unacknowledged -= 1
                world.records.check_refused(script.document, answer.message)
            else:
                answered(answer["job"] if isinstance(answer, dict) else None)

        def send() -> None:
            data = script.document.packed()
            if script.owner and script.owner not in world.people.ready:
                world.clock.after(0.5, send)
            elif "uploads" in world.faults.kinds and world.random.random() < 0.5:
                self.ask(Submit(data), accepted)
            else:
                submission = StoreSubmission(data, None, None, script.owner)
                world.bus.request(None, lambda: world.perform(submission), answered)

        if script.document.contents:
            world.uploads.send(script.document, send)
        else:
            send()

    def retry(self, submission: Submission) -> None:
        def answered(answer: dict | MeshdError) -> None:
            self._unacknowledged -= 1
            if isinstance(answer, dict) and answer["items"]:
                self._world.seen["jobs retried"] += 1
                self._follow(Submission(answer["job"], submission.script, retry_of=submission))

        self._unacknowledged += 1
        self.ask(api.RetryRequest(job=submission.id), answered)

    def cancel(self, then: Callable = lambda: None) -> None:
        """Cancels any one job, and again until it has ended."""

        def insist(answer: dict | MeshdError | None = None) -> None:
            gone = isinstance(answer, MeshdError) and "forgotten" in str(answer)
            if gone or (isinstance(answer, dict) and answer["state"].final):
                then()
            elif submission in self.submissions or name in self.forgotten:
                self._world.clock.after(
                    1 if answer else 0, self.ask, api.CancelRequest(job=submission.id), insist
                )

        if self.submissions:
            submission = self._world.random.choice(self.submissions)
            self.cancelled.add(name := submission.script.document.name)
            insist()

    def start_over(self, last_kept: int) -> None:
        """The store went back in time. The jobs that it still holds are owed an end, and are read afresh."""
        if self.cancelled:
            # A cancellation that is still on its way can meet another job under the same id.
            self.cancelled.add("any")
        kept = [each for each in self.submissions if each.id <= last_kept]
        self.submissions, self._asking = [], {}
        for each in kept:
            self._follow(Submission(each.id, each.script))

    def ask(self, request: api.Request | Submit, answer: Callable | None = None) -> None:
        """Asks every daemon that believes it leads, and again until one answers."""
        world, ticket, era = self._world, next(self._tickets), self._world.era
        self._asking[ticket] = answer or (lambda _: None)

        def deliver(daemon) -> None:
            if era == world.era:
                # The runtime gives each copy of a request a ticket of its own.
                copy = next(self._tickets)
                self._asking[copy] = lambda reply: self.hear(Reply(ticket, reply))
                daemon.tell_leader(Asked(copy, request))

        def send() -> None:
            if ticket in self._asking:
                for daemon in (leaders := world.leaders):
                    world.bus.send(None, daemon, deliver, daemon)
                world.clock.after(_WAIT + 0.5 if leaders else 0.5, send)

        send()

    def hear(self, reply: Reply) -> None:
        if answer := self._asking.pop(reply.ticket, None):
            answer(reply.answer)

    def _follow(self, submission: Submission) -> None:
        self.submissions.append(submission)
        self._read(submission)
        if submission.script.document.open:
            self._world.appends.feed(submission)

    def _read(self, submission: Submission) -> None:
        if submission in self.submissions:
            in_order = self._world.random.random() < 0.3
            request = api.ResultsRequest(
                job=submission.id,
                cursor=submission.cursor,
                wait=_WAIT,
                in_order=in_order,
                discard=self._world.appends.to_discard(submission),
            )
            self.ask(request, lambda answer: self._take(submission, answer))

    def _move_on(self, submission: Submission) -> None:
        """What a user does with a job that has ended."""
        world, document, kinds = self._world, submission.script.document, self._world.faults.kinds
        if (
            "retries" in kinds
            and not document.service
            and world.random.random() < (0.3 if submission.retry_of else 1)
        ):
            self.retry(submission)
        if world.random.random() < (0.6 if "uploads" in kinds else 0.3):
            self.forgotten.add(document.name)
            world.clock.after(
                world.random.choice((0, 0.01, 1)), self.ask, api.ForgetRequest(job=submission.id)
            )
            if "uploads" in kinds and world.random.random() < 0.5:
                # It may name the file that is about to be deleted.
                world.plan_job(0.02)

    def _take(self, submission: Submission, answer: PagePlan | MeshdError) -> None:
        world = self._world
        # Any other error means that the leader has not read the submission yet.
        if isinstance(answer, MeshdError) and "forgotten" in str(answer):
            world.records.check_forgotten(submission)
            self.submissions.remove(submission)
            return
        if isinstance(answer, PagePlan):
            world.records.check_page(submission, answer)
            submission.cursor = Ranges.union([answer.delivered, *(source.items for source in answer.sources)])
            if answer.final:
                submission.last_page = answer
                self._move_on(submission)
                return
        world.clock.after(world.random.uniform(0.05, 1.5), self._read, submission)
