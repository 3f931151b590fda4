"""A real leader and real members on a bus with no delay. The test says how each lease ends, and when."""

from collections import deque
from itertools import count

from meshd.base.effects import Publish
from meshd.config.fleet import Quotas, Timings
from meshd.leader import events
from meshd.leader.durable.replay import JournalMessage, Replay
from meshd.leader.machine import Leader
from meshd.leader.term import Setting
from meshd.member.core import events as slot
from meshd.member.core.machine import MemberMachine
from meshd.member.devices.survey import Survey
from meshd_protocol import answers, api
from meshd_protocol.errors import MeshdError
from meshd_protocol.fleet import Device
from meshd_protocol.job import KNOWN_FIELDS, parse_job
from meshd_protocol.journal import Admitted
from meshd_protocol.limits import GIB
from meshd_protocol.messages import (
    Availability,
    Beacon,
    Incarnation,
    Load,
    Offer,
    Orders,
    Picks,
    Refusal,
    SizeRequest,
)
from meshd_protocol.models import validate
from meshd_protocol.ranges import NOTHING
from meshd_protocol.results import ResultBatch
from meshd_protocol.subjects import Subjects

# Longer than a lease's target, so each lease has one item and none waits behind it.
SLOW = 1.0


def offer(cpus=1, **fields):
    machine = {"version": "1", "job_fields": KNOWN_FIELDS, "arch": "x86_64", "memory": 8 * GIB}
    return Offer(**machine | {"cpus": cpus, "programs": ["p", "q"]} | fields)


class Rig:
    def __init__(self, cpus, **quotas):
        """`cpus` names the members and gives each its size."""
        self.now = 0.0
        self.members, self.runs, self.stops, self.replies = {}, {}, set(), {}
        self.journal, self.results, self.picks, self.purges = [], [], [], []
        self.size_requests = []
        # The snapshots stream, and how many blobs it still takes.
        self.blobs, self.blob_room, self.blob_bytes_written = {}, 2**32, 0
        # Members that are cut off from the bus, and whether the leader is.
        self.silent, self.leader_deaf = set(), False
        self._setting = Setting(
            Incarnation(name="head", id="head", start=1), Subjects(), Timings(), Quotas(**quotas)
        )
        self._queue, self._ids, self._tickets = deque(), count(1), count(1)
        self.elect()
        for name, size in cpus.items():
            self.join(name, size)

    def elect(self):
        """Replaces the leader with one that knows only what is stored."""
        replay = Replay(self.journal)
        if named := replay.snapshot:
            replay.restore(self.blobs[named.name], [self.blobs[each.name] for each in named.parts])
        start = replay.start_of_results()
        for seq, batch in enumerate(self.results[start:], start + 1):
            replay.fold(seq, batch)
        ends = {"journal_seq": len(self.journal), "results": len(self.results), "submissions": 2**32}
        epoch, bid = replay.bid(self._setting.me, f"e{len(self.journal)}", above=0, **ends)
        self.leader = Leader(
            self._setting, epoch, replay.ledger, self._append(bid), self.now, least_debt=2**60
        )
        self.send(None, events.Tick())

    def snapshot(self):
        self.leader.term.debt = 2**61
        self.send(None, events.Tick())

    def join(self, name, cpus=1, start=1, **fields):
        self.runs = {lease: each for lease, each in self.runs.items() if each[0] != name}
        self.silent.discard(name)
        me = Incarnation(name=name, id=name, start=start)
        self.members[name] = MemberMachine(me, offer(cpus, **fields), Subjects(), Timings())
        self.send(name, slot.Tick())

    def submit(self, key=None, **fields):
        document, job = (
            parse_job(({} if {"command", "model"} & fields.keys() else {"program": "p"}) | fields),
            next(self._ids),
        )
        admitted = Admitted(
            job=job, token=f"t{job}", submitted_at=0, spec=document.packed(), total=document.total, key=key
        )
        self.send(None, events.Submitted(admitted, 0))
        return job

    def request(self, verb, **fields):
        """Returns the ticket that `replies` will hold the answer under."""
        ticket = next(self._tickets)
        self.send(None, events.Asked(ticket, validate(api.REQUESTS[verb], fields)))
        return ticket

    def ask(self, verb, **fields):
        answer = self.replies[self.request(verb, **fields)]
        if isinstance(answer, MeshdError):
            raise answer
        return answer

    def status(self, job):
        return answers.JobStatus(**self.ask("status", job=job))

    def reasons(self, job):
        return {each["member"]: each["reason"] for each in self.ask("explain", job=job)["picks"]}

    def grants(self, name):
        return [grant for member, grant in self.runs.values() if member == name]

    def running(self, name):
        """The job and items of each lease that runs there, oldest first."""
        return [(grant.lease.job, *grant.lease.items) for grant in self.grants(name)]

    def finish(self, name, *, ok=True, item_seconds=SLOW, which=0, body=b""):
        grant = self.grants(name)[which]
        lease = grant.lease
        batch = ResultBatch(
            job=lease.job,
            token=lease.token,
            lease=lease.id,
            member=name,
            attempt=grant.attempt,
            items=lease.items,
            failed=NOTHING if ok else lease.items,
            error=None if ok else "exit code 1",
            seconds=item_seconds * len(lease.items),
            part=lease.part,
            body=body,
        )
        self._end(lease.id, batches=(batch,))
        return lease

    def refuse(self, name, kind, why):
        lease = self.grants(name)[0].lease
        self._end(lease.id, refusal=Refusal(job=lease.job, token=lease.token, kind=kind, why=why))

    def probe(self, name, devices, labels=None):
        survey = Survey([Device(**each) for each in devices], labels or {}, {})
        self.send(name, slot.Probed(survey))

    def claims(self, name):
        """The device keys of each lease that runs there, oldest first."""
        claims = (grant.lease.claim for grant in self.grants(name))
        return [[each.key for each in claim.devices] if claim else [] for claim in claims]

    def obey_stops(self, started=0):
        """`started` is how many items of each lease were running."""
        for lease in sorted(self.stops & self.runs.keys()):
            self._end(lease, evicted=self.runs[lease][1].lease.items.slice(0, started))

    def sense(self, name, **availability):
        self.send(name, slot.Sensed(Availability(**availability), Load(), []))

    def pause(self, name):
        self.send(name, slot.Sensed(Availability(unavailable="paused by its owner"), Load(), [], "evict"))

    def advance(self, seconds):
        end = self.now + seconds
        while True:
            machines = {None: self.leader, **self.members}
            name = min(machines, key=lambda each: machines[each].wake_at)
            self.now = max(self.now, min(end, machines[name].wake_at))
            if machines[name].wake_at > end:
                return
            self.send(name, events.Tick() if name is None else slot.Tick())

    def send(self, to, event):
        """Delivers the event to a member or, for None, the leader, and then all that follows from it."""
        self._queue.append((to, event))
        while self._queue:
            to, event = self._queue.popleft()
            for effect in (self.leader if to is None else self.members[to]).handle(event, self.now):
                self._perform(to, effect)

    def _end(self, lease, **progress):
        self.send(self.runs.pop(lease)[0], slot.Progress(lease, ended=True, **progress))

    def _append(self, append):
        assert append.after == len(self.journal)
        self.journal.append(JournalMessage(append.after + 1, append.id, True, append.data))
        return events.Tail(append.after + 1, append.id)

    def _perform(self, name, effect):
        match effect:
            case Publish() if not self.leader_deaf and name not in self.silent:
                self._queue.extend((to, effect.message) for to in self._hearers(effect.message))
            case events.Append():
                self._append(effect)
                self._queue.append((None, events.Appended(stored=True)))
            case events.Inspect():
                self._queue.append(
                    (None, events.Inspected(events.Tail(len(self.journal), self.journal[-1].id)))
                )
            case events.CatchUp():
                self._queue.append((None, events.CaughtUp()))
            case events.Reply():
                self.replies[effect.ticket] = effect.answer
            case events.Purge():
                self.purges.append(effect)
            case events.StepDown():
                raise AssertionError(effect)
            case events.SaveSnapshot() | events.Compact():
                self._keep_snapshots(effect)
            case slot.Run():
                self.runs[effect.grant.lease.id] = name, effect.grant
            case slot.Stop():
                self.stops.add(effect.lease)
            case slot.StoreBatch():
                self.results.append(effect.batch)
                self._queue.append((name, slot.Stored(len(self.results))))
                self._queue.append((None, events.ResultRead(len(self.results), effect.batch)))

    def _keep_snapshots(self, effect):
        if isinstance(effect, events.Compact):
            self.blobs = {name: data for name, data in self.blobs.items() if name not in effect.snapshots}
            return
        stored = dict(list(effect.blobs.items())[: self.blob_room])
        self.blobs |= stored
        self.blob_bytes_written += sum(map(len, stored.values()))
        self._queue.append((None, events.SnapshotSaved(stored == effect.blobs, frozenset(self.blobs))))

    def _hearers(self, message):
        match message:
            case Picks():
                self.picks.append(message)
                return []
            case SizeRequest():
                self.size_requests.append(message)
                return []
            case Beacon():
                return [None, *(name for name in self.members if name not in self.silent)]
            case Orders():
                return {message.to.name} - self.silent
        return [None]
