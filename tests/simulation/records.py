"""Judges what readers are told against the raw streams, without the ledger's help."""

from meshd.leader.events import PagePlan
from meshd.leader.log.retry_state import CRASH_LIMIT
from meshd_protocol.job import JobState
from meshd_protocol.journal import Lost
from tests.simulation.client import Submission
from tests.simulation.violation import require


class Records:
    def __init__(self, world) -> None:
        self._world = world
        self.losses: list[Lost] = []
        self.purged: set[str] = set()
        # By sequence, the batches that jobs had when they were trimmed.
        self.trimmed: dict = {}

    @property
    def _tight(self) -> bool:
        return "tight quotas" in self._world.faults.kinds

    def check_forgotten(self, submission: Submission) -> None:
        asked = submission.script.document.name in self._world.client.forgotten
        require(asked or self._tight, 1, f"acknowledged job {submission.id} is gone")

    def check_refused(self, document, why: str) -> None:
        world = self._world
        if "not uploaded" in why:
            require(world.uploads.may_be_missing(document), 21, f"{document.name} lost its promised file")
        else:
            retried = "it retries was forgotten" in why and document.name in world.client.forgotten
            require(
                self._tight or retried or self._orphaned(document), 1, f"{document.name} was refused: {why}"
            )

    def check_page(self, submission: Submission, page: PagePlan) -> None:
        document = submission.script.document
        if page.status.state is JobState.REJECTED:
            self.check_refused(document, page.status.reason)
            return
        if page.token in self.purged:
            # It was forgotten while the page was on its way.
            self.check_forgotten(submission)
            return
        require(page.status.name == document.name, 15, f"job {submission.id} is now {page.status.name}")
        results = self._world.store.results.messages
        for source in page.sources:
            seq = source.place if isinstance(source.place, int) else None
            for item in source.items:
                require(
                    item not in submission.places, 2, f"item {item} of job {submission.id} has two records"
                )
                submission.places[item] = seq
                if seq in results and item not in results[seq].failed:
                    submission.succeeded.add(item)
                if submission.retry_of and item in submission.retry_of.succeeded:
                    kept = seq == submission.retry_of.places[item] and seq in results
                    require(kept, 22, f"item {item} of job {submission.id} ran again, or lost its record")
                elif seq is None:
                    self._check_crashed(submission, page.status.id, item)
                else:
                    self._check_record(submission, page.token, item, seq)
        if page.final:
            self._check_ending(submission, page)

    def check_unchanged(self, submission: Submission, ledger) -> None:
        """What a reader was told, perhaps by several leaders, is what the last leader would tell it."""
        record, what = ledger.job(submission.id), f"job {submission.id}"
        if record is None or record.admitted.token in self.purged:
            self.check_forgotten(submission)
            return
        require(record.outcome == submission.last_page.status.state, 1, f"{what} has two final states")
        places = dict.fromkeys(record.settled)
        for start, stop, seq in record.segments.find(record.settled):
            places |= dict.fromkeys(range(start, stop), seq)
        places |= {item: submission.places[item] for item in record.discarded}
        require(places == submission.places, 2, f"the records of {what} changed after they were read")

    def _check_record(self, submission: Submission, token: str, item: int, seq: int) -> None:
        document, what = submission.script.document, f"item {item} of job {submission.id}"
        results = self._world.store.results.messages
        batch = results.get(seq)
        require(batch and item in batch.items, 2, f"the record of {what} is not at {seq}")
        require(batch.token == token and batch.body.decode() == document.name, 15, f"{what} is another job's")
        earlier = [
            each
            for at, each in (self.trimmed | results).items()
            if at < seq and each.token == token and item in each.items
        ]
        if batch.part:
            self._check_gang(document, batch, what)
            return
        require(all(item in each.failed for each in earlier), 2, f"{what} had an earlier success")
        if item in batch.failed:
            failures = len({each.lease for each in (*earlier, batch)})
            spent = failures >= document.max_attempts or item in batch.spent
            require(spent, 9, f"{what} was given up after {failures} failures")

    def _check_gang(self, document, batch, what: str) -> None:
        results = (self.trimmed | self._world.store.results.messages).values()
        parts = [each for each in results if (each.token, each.items) == (batch.token, batch.items)]
        if batch.failed:
            failures = len({each.part.gang for each in parts if each.failed})
            require(failures >= document.max_attempts, 9, f"{what} was given up after {failures} failures")
        else:
            ranks = {
                each.part.rank for each in parts if each.part.gang == batch.part.gang and not each.failed
            }
            require(len(ranks) == batch.part.size, 2, f"{what} succeeded with ranks {ranks} alone")

    def _orphaned(self, document) -> bool:
        """Whether a job that it follows has ended otherwise than it had to, or may be forgotten."""
        world, earlier = self._world, document.after + document.after_any
        undone = any(world.invariants.ending(each) not in (None, JobState.DONE) for each in document.after)
        return undone or bool(earlier and (self._tight or world.client.forgotten))

    def _check_crashed(self, submission: Submission, job: int, item: int) -> None:
        losses = sum(item in loss.running.get(job, ()) for loss in self.losses)
        require(losses >= CRASH_LIMIT, 9, f"item {item} of job {job} was given up after {losses} losses")
        # Not with retries: each crashes the member anew, and an item beside them all reaches the limit.
        if not self._world.faults.kinds - {"poison", "services", "after", "uploads", "open"}:
            require(
                submission.script.poison == item, 9, f"item {item} of job {job} paid for another's crashes"
            )

    def _check_ending(self, submission: Submission, page: PagePlan) -> None:
        status, document, world = page.status, submission.script.document, self._world
        what = f"job {submission.id} is {status.state} ({status.reason})"
        require(status.succeeded + status.failed == len(submission.places), 2, f"{what} with other counts")
        complete = len(submission.places) == submission.script.total
        too_many = document.max_failures is not None and status.failed > document.max_failures
        cannot_start = any(host.defects.get(document.program) == "cannot start" for host in world.hosts)
        justified = {
            JobState.DONE: complete and not status.failed,
            JobState.DONE_WITH_FAILURES: complete and status.failed and not too_many,
            JobState.CANCELLED: {document.name, "any"} & world.client.cancelled or self._orphaned(document),
            JobState.EXPIRED: document.deadline,
            JobState.FAILED: too_many or cannot_start or (self._tight and "quota" in str(status.reason)),
        }
        require(justified.get(status.state), 1, f"{what} for no reason")
