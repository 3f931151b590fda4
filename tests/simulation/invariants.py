"""Watches every event. It knows what really happened, which no daemon does."""

import re
from dataclasses import dataclass

from meshd.base.effects import Publish
from meshd.leader.events import Compact, ReadSnapshot
from meshd.leader.log.replay import Replay
from meshd.leader.log.writer import Append
from meshd_protocol import codec, journal
from meshd_protocol.job import JobState
from meshd_protocol.messages import Beacon, Holding, Incarnation, Orders
from meshd_protocol.ranges import NOTHING, Ranges
from tests.simulation import claims
from tests.simulation.violation import require


@dataclass
class _Granted:
    member: str
    era: int
    journal_seq: int
    gang: str | None
    holder: object = None
    succeeded: Ranges = NOTHING


class Invariants:
    def __init__(self, world) -> None:
        self._world = world
        self._granted: dict[str, dict[str, _Granted]] = {}
        self._submitted_at: dict[str, float] = {}
        self._joined: list[Incarnation] = []
        # Results were deleted while no snapshot could be saved, so a replay lacks their usage until one is.
        self.snapshot_refused = self.purged_for_room = False
        self.start_over()

    def start_over(self) -> None:
        """The store was replaced, and what its journal said no longer binds."""
        self._epoch = None
        self._elected: set[int] = set()
        self._ended: dict[int, JobState] = {}
        self._aliases: dict[int, int] = {}
        self._lost_at: dict[str, int] = {}
        self._up: dict[str, set[str]] = {}
        self._wronged: set[tuple[str, str]] = set()

    def elected(self, leadership) -> None:
        self._world.seen["elections"] += 1
        if leadership.era == self._world.era:
            number = leadership.leader.state.epoch.number
            require(number not in self._elected, 4, f"epoch {number} was won twice")
            self._elected.add(number)

    def appended(self, append: Append) -> None:
        world, entry = self._world, codec.decode(journal.Entry, append.data)
        if self._epoch is None or isinstance(entry.records[0].change, journal.Elected):
            self._epoch = entry.epoch
        if entry.epoch != self._epoch:
            # The fence is a number, so an append can outlive its store and fit the next. Replay skips it.
            require(world.era, 4, f"epoch {entry.epoch.number} wrote after {self._epoch.number} began")
            return
        for change in (record.change for record in entry.records):
            world.seen[change.kind] += 1
            world.uploads.recorded(change)
            if isinstance(change, journal.Snapshotted):
                self.snapshot_refused = self.purged_for_room = False
            elif isinstance(change, journal.Lost):
                self._lost_at[change.member] = world.store.journal.last
                world.records.losses.append(change)
                require(
                    (entry.epoch.token, change.member) not in self._wronged, 7, f"{change.member} was well"
                )
            elif isinstance(change, journal.Joined):
                self._joined.append(change.member)
            elif isinstance(change, journal.Ended):
                require(world.torn or change.job not in self._ended, 1, f"job {change.job} ended twice")
                self._ended[change.job] = change.state
            elif isinstance(change, journal.Admitted) and change.rejected:
                self._ended[change.job] = JobState.REJECTED
            elif isinstance(change, journal.Aliased):
                self._aliases[change.alias] = change.job
            elif isinstance(change, journal.Judged):
                world.gangs.check_judged(change)

    def ending(self, job: int) -> JobState | None:
        return self._ended.get(self._aliases.get(job, job))

    def compacting(self, compact: Compact) -> None:
        snapshot = Replay(self._world.store.journal.messages.values()).snapshot
        if snapshot is None:
            require(not compact.journal and not compact.submissions, 14, "a purge comes before any snapshot")
            return
        require(compact.journal <= snapshot.journal_seq + 1, 14, "a purge passes the snapshot")
        require(compact.submissions <= snapshot.submissions_seq + 1, 14, "a purge takes unread submissions")
        needed = {each.name for each in (snapshot, *snapshot.parts)}
        require(not needed & compact.snapshots, 14, "a purge takes a part of the snapshot")

    def submitted(self, name: str) -> None:
        self._submitted_at.setdefault(name, self._world.clock.now)

    def stored(self, batch) -> None:
        if not batch.part:
            self._granted[batch.token][batch.lease].succeeded |= batch.items - batch.failed

    def refused(self, daemon) -> None:
        self._world.seen["names refused"] += 1
        rivals = [each for each in self._joined if each.name == daemon.me.name and each.id != daemon.me.id]
        require(rivals, 12, f"{daemon.me.name} was refused its own name")

    def item_started(self, daemon, running) -> None:
        self._world.seen["items run"] += 1
        job, part = running.run.job, running.lease.part
        endings = [self.ending(each) for each in job.after], [self.ending(each) for each in job.after_any]
        require(
            set(endings[0]) <= {JobState.DONE} and all(endings[1]), 20, f"{job.name} started at {endings}"
        )
        self._world.pipeline.item_started(job, running.item)
        self._world.people.check_running(job.person)
        if job.no_overlap:
            for other in (each for peer in self._world.daemons for each in peer.slots.running.values()):
                same = (other.lease.token, other.item) == (running.lease.token, running.item)
                peer = part and other.lease.part and other.lease.part.gang == part.gang
                require(
                    other is running or peer or not same,
                    10,
                    f"item {running.item} of job {running.lease.job}",
                )

    def after_member_event(self, daemon, event: object) -> None:
        held, offer = daemon.member.holdings.leases, daemon.host.offer
        if isinstance(event, Orders):
            for grant in (grant for grant in event.grants if grant.lease.id in held):
                lease, job = grant.lease, held[grant.lease.id].job
                granted = self._granted[lease.token][lease.id]
                if granted.holder is None:
                    require(not daemon.member.availability.unavailable, 6, "it took a lease while paused")
                    require(job.model or job.program in offer.programs, 6, "it does not offer the program")
                    require(lease.epoch == daemon.member.epoch, 4, "a member obeyed an old epoch")
                    granted.holder = daemon
                    if job.open:
                        self._world.appends.check_grant(grant, job.name)
                    if lease.part:
                        self._world.gangs.held(grant, daemon.me.name)
        if running := daemon.slots.running:
            require(running.keys() <= held.keys(), 11, "a slot runs a lease that is not held")
            claims.check_slots(daemon)
            for each in running.values():
                self._check_owner_is_obeyed(daemon, each)

    def after_leader_event(self, leadership, event: object, effects: list) -> None:
        state = leadership.leader.state
        state.leases.validate()
        for job in state.jobs.values():
            if job.record.outcome == JobState.EXPIRED:
                age = self._world.clock.now - self._submitted_at[job.document.name]
                require(age >= 0.99 * job.document.deadline, 8, f"job {job.id} expired after {age:.1f} s")
        self._note_losses(state, event)
        # A deposed leader has not heard of later limits, and can admit nothing.
        if state.epoch == self._epoch:
            self._world.people.after_leader_event(state, effects)
        for effect in effects:
            if isinstance(effect, Publish) and isinstance(effect.message, Orders):
                for grant in effect.message.grants:
                    self._check_grant(leadership, grant.lease, effect.message.to.name)
                    claims.check_grant(self._world, state, effect.message.to.name, grant.lease)

    def check_replay(self, leadership) -> bool:
        """Whether it could be checked: the journal must hold all that the leader has decided, and no more."""
        state, store = leadership.leader.state, self._world.store
        if (
            not state.journal.writer.settled
            or state.journal.writer.tail != store.tail()
            or leadership.era != self._world.era
        ):
            return False
        if self.purged_for_room:
            return True
        replay = Replay(store.journal.messages.values())
        if replay.snapshot:
            data, *parts = store.perform(ReadSnapshot(replay.snapshot, store.journal.last))
            replay.restore(data, parts)
        for seq, batch in store.results.after(replay.start_of_results()):
            if seq <= state.ledger.results_seq:
                replay.fold(seq, batch)
        ends = {"results": store.results.last, "submissions": store.submissions.last}
        nobody = state.settings.me.model_copy(update={"name": "nobody"})
        replay.bid(nobody, "check", above=0, journal_seq=store.journal.last, **ends)
        live, replayed = (
            codec.unpack(ledger.snapshot()) | {each.job: each._asdict() for each in ledger.ended()}
            for ledger in (state.ledger, replay.ledger)
        )
        # The cursor can differ by results that have been purged since.
        del live["results_seq"], replayed["results_seq"]
        require(live == replayed, 14, _difference(live, replayed))
        require(
            state.ledger.stored.by_person == replay.ledger.stored.by_person,
            14,
            "people's stored bytes differ",
        )
        self._world.seen["replays compared"] += 1
        return True

    def check_at_rest(self, leadership) -> None:
        state = leadership.leader.state
        for member in state.members.values():
            books = member.leases, member.slots, member.capacity.used_millicpus, member.orphans
            require(not any(books), 13, f"the leader still counts {books} against {member.name}")
        for daemon in self._world.daemons:
            require(not daemon.member.holdings.leases, 13, f"{daemon.me.name} still holds leases")

    def _check_owner_is_obeyed(self, daemon, running) -> None:
        job = running.run.job
        action, exclusive = daemon.sensed.action, job.no_overlap or job.service or running.lease.part
        if action == "evict" or (action == "freeze" and exclusive):
            require(
                running.killed_at <= daemon.sensed_at + daemon.sensed.grace + 1e-6,
                6,
                "an item was not evicted",
            )
        frozen = action == "freeze" and not running.stopping
        require(running.frozen == frozen, 6, f"an item is {'not ' * frozen}frozen")

    def _note_losses(self, state, event: object) -> None:
        """A deposed leader may think what it likes. A loss is wrong only once it reaches the journal."""
        world = self._world
        before, self._up[state.epoch.token] = self._up.get(state.epoch.token), set(state.members.up)
        if before and isinstance(event, Beacon):
            since = world.clock.now - world.timings.lost_after - world.timings.heartbeat
            for name in before - state.members.up.keys():
                holder = state.members[name].record.incarnation
                if any(each.me == holder and each.host.troubled_until < since for each in world.daemons):
                    self._wronged.add((state.epoch.token, name))

    def _check_grant(self, leadership, lease: Holding, member: str) -> None:
        """Items are leased twice only after their holder's loss is in the journal."""
        earlier = self._granted.setdefault(lease.token, {})
        tail = leadership.leader.state.journal.writer.tail.seq
        gang = lease.part and lease.part.gang
        for other_id, other in earlier.items():
            if gang and gang == other.gang:
                continue
            if other.era != self._world.era or self._lost_at.get(other.member, -1) >= other.journal_seq:
                continue
            # A deposed leader's last orders are harmless until a member that has not heard of it obeys.
            if lease.epoch != self._epoch:
                continue
            what = f"items {lease.items.bounds} of job {lease.job} went to {member}"
            require(not lease.items & other.succeeded, 3, f"{what} after they succeeded on {other.member}")
            held = other.holder and other.holder.alive and other.holder.member.holdings.leases.get(other_id)
            require(not (held and held.pending & lease.items), 5, f"{what} while {other.member} holds them")
        earlier[lease.id] = _Granted(member, leadership.era, tail, gang)


def _difference(live: object, replayed: object, path: str = "") -> str:
    if live == replayed:
        return ""
    if re.fullmatch(r"/jobs/\d+|/\d+/packed", path):
        # As text, since 0 and 0.0 are equal but are packed apart.
        live, replayed = (
            {name: repr(value) for name, value in codec.unpack(each).items()} for each in (live, replayed)
        )
    if isinstance(live, list) and isinstance(replayed, list) and len(live) == len(replayed):
        live, replayed = dict(enumerate(live)), dict(enumerate(replayed))
    if isinstance(live, dict) and isinstance(replayed, dict):
        key = next(key for key in (*live, *replayed) if live.get(key) != replayed.get(key))
        return _difference(live.get(key), replayed.get(key), f"{path}/{key}")
    return f"{path} is {live!s:.200} live and {replayed!s:.200} replayed"
