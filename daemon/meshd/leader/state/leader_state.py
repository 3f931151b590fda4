"""Puts a leader's tables together."""

from dataclasses import dataclass

from meshd.config.fleet import Quotas, Timings
from meshd.leader.state.agenda import Agenda, Timers
from meshd.leader.state.eligibility import EligibilityTable
from meshd.leader.state.jobs import JobTable
from meshd.leader.state.journal import Journal
from meshd.leader.state.leases import LeaseTable
from meshd.leader.state.members import MemberTable
from meshd.leader.state.orders import OrderBook
from meshd.leader.state.people import PeopleTable
from meshd.leader.state.queue import JobQueue
from meshd_protocol.messages import Epoch, Incarnation
from meshd_protocol.subjects import Subjects


@dataclass(frozen=True)
class LeaderSettings:
    me: Incarnation
    subjects: Subjects
    timings: Timings
    quotas: Quotas
    # A snapshot is taken once a replay would cost as much as this many small messages.
    snapshot_every: int = 500


class LeaderState:
    """Everything that a leader knows during one epoch. Change it only through the tables' methods."""

    def __init__(self, settings: LeaderSettings, epoch: Epoch, journal: Journal, silent_for: float) -> None:
        self.settings = settings
        self.epoch = epoch
        self.journal = journal
        self.ledger = journal.ledger
        self.agenda = agenda = Agenda()
        self.timers = Timers()
        self.orders = OrderBook(journal, epoch, settings.subjects)
        self.members = members = MemberTable(journal, settings.me, silent_for)
        self.jobs = jobs = JobTable(journal.ledger, agenda, members)
        self.people = PeopleTable(journal.ledger)
        self.eligibility = EligibilityTable(journal, agenda, self.timers, members, jobs, self.people)
        self.queue = JobQueue(journal, agenda, jobs, self.people)
        self.leases = LeaseTable(epoch, journal, agenda, self.orders, members, jobs, self.queue)

    @property
    def now(self) -> float:
        return self.journal.now

    @property
    def job_quota(self) -> int:
        """The bytes that one job may store."""
        chosen = self.settings.quotas.job_bytes
        return self.people.store_room if chosen is None else chosen

    def set_store_room(self, room: int) -> None:
        self.people.store_room = room
