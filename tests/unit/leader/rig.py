"""A real leader and real members on a bus with no delay. The test says how each lease ends, and when."""

from collections import deque
from functools import partial
from itertools import count

from meshd.base.effects import Publish, Tick
from meshd.config.fleet import Quotas, Timings
from meshd.leader import events
from meshd.leader.loop import Bid, LeaderLoop
from meshd.leader.state.leader_state import LeaderSettings
from meshd.member.core import events as slot
from meshd.member.core.machine import MemberMachine
from meshd.member.devices.survey import Survey
from meshd_protocol import answers, api, codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.fleet import Device
from meshd_protocol.job import KNOWN_FIELDS
from meshd_protocol.limits import GIB
from meshd_protocol.messages import (
    Availability,
    Beacon,
    FolderQuestion,
    Incarnation,
    Load,
    Logins,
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
from tests.simulation.store import Store

# Longer than a lease's target, so each lease has one item and none waits behind it.
SLOW = 1.0


def offer(cpus=1, **fields):
    machine = {"version": "1", "job_fields": KNOWN_FIELDS, "arch": "x86_64", "memory": 8 * GIB}
    return Offer(**machine | {"cpus": cpus, "programs": ["p", "q"]} | fields)


class _Host:
    """The leader's `LeaderHost`."""

    def __init__(self, rig):
        self._rig = rig

    def now(self):
        return self._rig.now

    def new_token(self):
        return f"e{self._rig.store.journal.last}"

    def perform(self, operation, done):
        self._rig.operations.append(operation)
        self._rig._later(operation, self._rig._complete, operation, done)

    def send(self, output):
        self._rig.outputs.append(output)
        self._rig._obey(None, output)

    def on_elected(self, epoch, results_seq, submissions_seq):
        pass

    def on_ended(self, ending):
        assert ending.why is None, ending
        self._rig.ending = ending


class Rig:
    def __init__(self, cpus, **quotas):
        """`cpus` names the members and gives each its size."""
        self.now = 0.0
        self.store = Store()
        self.members, self.runs, self.stops, self.replies = {}, {}, set(), {}
        self.picks, self.size_requests, self.operations, self.outputs = [], [], [], []
        # Members that are cut off from the bus, and whether the leader is.
        self.silent, self.leader_deaf = set(), False
        # The store is slow with operations of these types, and with results if `ResultRead` is one.
        self.slow, self._delayed = (), []
        me = Incarnation(name="head", id="head", start=1)
        self.settings = LeaderSettings(me, Subjects(), Timings(), Quotas(**quotas), snapshot_every=2**40)
        self._queue, self._tickets = deque(), count(1)
        self.elect()
        for name, size in cpus.items():
            self.join(name, size)

    @property
    def journal(self):
        return list(self.store.journal.messages.values())

    @property
    def results(self):
        return list(self.store.results.messages.values())

    @property
    def blobs(self):
        return dict(self.store.snapshots.messages.values())

    @property
    def purges(self):
        return [each for each in self.operations if isinstance(each, events.Purge)]

    @property
    def leader(self):
        return self.loop.leader

    def elect(self):
        """Replaces the leader with one that knows only what is stored."""
        self.loop, self.ending = LeaderLoop(_Host(self), self.settings), None
        self._run(self.loop.campaign, Bid())
        self._read_through = self.leader.state.ledger.submissions_seq if self.leader else 0

    def snapshot(self):
        self.leader.state.journal.count_message(2**61)
        self.send(None, Tick())

    def catch_up(self, then_slow=()):
        """Finishes all that the store was slow with."""
        delayed, self.slow, self._delayed = self._delayed, then_slow, []
        for step in delayed:
            self._run(*step)

    def join(self, name, cpus=1, start=1, **fields):
        self.runs = {lease: each for lease, each in self.runs.items() if each[0] != name}
        self.silent.discard(name)
        me = Incarnation(name=name, id=name, start=start)
        self.members[name] = MemberMachine(me, offer(cpus, **fields), Subjects(), Timings())
        self.send(name, slot.Tick())

    def submit(self, key=None, retry_of=None, by=None, **fields):
        """Appends to the submissions stream, as any client can. `retry_of` is the header that a retry has."""
        document = ({} if {"command", "model"} & fields.keys() else {"program": "p"}) | fields
        data = codec.pack(document | {"idempotency_key": key} if key else document)
        self._run(partial(self._complete, events.StoreSubmission(data, None, retry_of, by)), lambda _: None)
        return self.store.submissions.last

    def request(self, verb, by=None, **fields):
        """Returns the ticket that `replies` will hold the answer under."""
        return self.ask_for(validate(api.VERBS[verb].request, fields), by=by)

    def ask_for(self, request, message_id=None, by=None):
        self.send(None, events.Asked(ticket := next(self._tickets), request, message_id, by))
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
            machines = {None: self.loop, **self.members}
            name = min(machines, key=lambda each: machines[each].wake_at)
            self.now = max(self.now, min(end, machines[name].wake_at))
            if machines[name].wake_at > end:
                return
            self.send(name, Tick())

    def send(self, to, event):
        """Delivers the event to a member or, for None, the leader, and then all that follows from it."""
        self._run(self._deliver, to, event)

    def _run(self, *step):
        self._queue.append(step)
        while self._queue:
            action, *arguments = self._queue.popleft()
            action(*arguments)

    def _later(self, what, *step):
        (self._delayed if isinstance(what, self.slow) else self._queue).append(step)

    def _complete(self, operation, done):
        if isinstance(operation, events.CatchUpResults | events.CatchUpSubmissions):
            done(self.store.submissions.last)
            return
        result = self.store.perform(operation)
        done(result)
        # A reader never goes back, even if its stream has.
        if isinstance(operation, events.StoreSubmission) and result > self._read_through:
            self._read_through = result
            self.loop.feed(
                events.SubmissionRead(
                    result,
                    operation.data,
                    0,
                    f"t{result}",
                    operation.retry_of,
                    operation.message_id,
                    caller=operation.caller,
                )
            )

    def _deliver(self, to, event):
        if to is None:
            self.loop.feed(event)
        else:
            for effect in self.members[to].handle(event, self.now):
                self._obey(to, effect)

    def _end(self, lease, **progress):
        self.send(self.runs.pop(lease)[0], slot.Progress(lease, ended=True, **progress))

    def _obey(self, name, effect):
        match effect:
            case Publish() if not self.leader_deaf and name not in self.silent:
                self._queue.extend(
                    (self._deliver, to, effect.message) for to in self._hearers(effect.message)
                )
            case events.Reply():
                self.replies[effect.ticket] = effect.answer
            case slot.Run():
                self.runs[effect.grant.lease.id] = name, effect.grant
            case slot.Stop():
                self.stops.add(effect.lease)
            case slot.StoreBatch():
                read = events.ResultRead(self.store.results.add(effect.batch), effect.batch)
                self._queue.append((self._deliver, name, slot.Stored(read.seq)))
                self._later(read, self._deliver, None, read)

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
            case Logins() | FolderQuestion():
                return []
        return [None]
