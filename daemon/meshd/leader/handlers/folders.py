"""Asks members whether they can enter the folder of a job that waits.

A member finds that out by itself when it gets a lease. On a full fleet that can take hours, and the job would
wait them out only to fail.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from cachetools import TTLCache

from meshd.base.effects import Publish
from meshd.leader.handlers.procedures import Procedure, Procedures, Until
from meshd.leader.state.entities import OpenJob
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol.messages import FolderAnswer, FolderQuestion, Refusal

# Most jobs have started by then.
_DELAY_SECONDS = 0.1
_ANSWER_SECONDS = 0.75
_MAX_FOLDERS_A_ROUND = 16
# A member starts a process to answer, which a stream of short jobs from one folder should not pay for.
_OPEN_SECONDS, _MAX_OPEN = 1.0, 1000


@dataclass(eq=False)
class FolderChecker:
    _state: LeaderState
    _procedures: Procedures

    def __post_init__(self) -> None:
        self._waiting: dict[FolderQuestion, list[OpenJob]] = {}
        self._checking = False
        # For each question that is being asked, by member, why it cannot enter. None if it can.
        self._answers: dict[FolderQuestion, dict[str, str | None]] = {}
        # Those that a member could enter a moment ago.
        self._open = TTLCache[FolderQuestion, bool](_MAX_OPEN, _OPEN_SECONDS, lambda: self._state.now)

    def on_queued(self, job: OpenJob) -> None:
        document = job.document
        if document.cwd and document.runs_in_cwd and not job.started and self._state.jobs.first_queued(job):
            question = FolderQuestion(person=document.person, folder=document.cwd)
            self._waiting.setdefault(question, []).append(job)
            if not self._checking:
                self._procedures.start(self._check_in_rounds())

    def on_answer(self, answer: FolderAnswer) -> None:
        if (answers := self._answers.get(answer.question)) is not None:
            answers[answer.member.name] = answer.why_not

    def _check_in_rounds(self) -> Procedure[None]:
        self._checking = True
        while self._waiting:
            yield Until(timeout=_DELAY_SECONDS)
            for question, jobs in list(self._waiting.items()):
                due = question not in self._answers and question not in self._open
                if due and len(self._answers) < _MAX_FOLDERS_A_ROUND:
                    del self._waiting[question]
                    if jobs := [job for job in jobs if job.entry and not job.started]:
                        self._procedures.start(self._check(question, jobs))
        self._checking = False

    def _check(self, question: FolderQuestion, jobs: list[OpenJob]) -> Procedure[None]:
        """Asks one member, which is enough if it can enter, and otherwise all."""
        state, answers = self._state, self._answers.setdefault(question, {})
        yield from self._ask(question, sorted(jobs[0].eligible)[:1])
        if None not in answers.values():
            yield from self._ask(question, sorted(state.members.up.keys() - answers.keys()))
        else:
            self._open[question] = True
        del self._answers[question]
        for job in jobs:
            for member, why in sorted(answers.items()):
                if why and state.jobs.is_open(job) and member in state.members and not job.without_cwd:
                    refusal = Refusal(job=job.id, token=job.token, kind="path", why=why, cwd=True)
                    state.eligibility.refuse(job, member, refusal)

    def _ask(self, question: FolderQuestion, members: Iterable[str]) -> Procedure[None]:
        asked = set(members)
        for name in sorted(asked):
            self._state.journal.emit_now(
                Publish(self._state.settings.subjects.member("enter", name), question)
            )
        yield Until(lambda: asked <= self._answers[question].keys(), _ANSWER_SECONDS)
