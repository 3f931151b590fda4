"""What really became of each start of a gang, and what its parts do when a peer goes."""

from dataclasses import dataclass, field

from meshd_protocol.journal import Judged
from meshd_protocol.messages import Grant
from tests.simulation.violation import require


@dataclass
class _Gang:
    # By rank, the members that have held a claim.
    holders: dict[int, str] = field(default_factory=dict)
    running: list = field(default_factory=list)
    broken: bool = False
    # Whether a part failed by itself, rather than for the loss of a peer.
    guilty: bool = False


class Gangs:
    def __init__(self, world) -> None:
        self._world = world
        self._gangs: dict[str, _Gang] = {}

    def held(self, grant: Grant, member: str) -> None:
        part = grant.lease.part
        self._gangs.setdefault(part.gang, _Gang()).holders[part.rank] = member

    def started(self, slots, running) -> None:
        self._world.seen["parts run"] += 1
        part, peers = running.lease.part, running.run.grant.peers
        gang = self._gangs.setdefault(part.gang, _Gang())
        holders = [gang.holders.get(rank) for rank in range(part.size)]
        require(holders == [each.member for each in peers], 18, f"{part} started while {holders} held claims")
        require(len(set(holders)) == part.size, 18, f"{part} shares a member: {holders}")
        require(all(each.lease.part != part for _, each in gang.running), 18, f"{part} started twice")
        gang.running.append((slots, running))
        if gang.broken:
            self._notice(slots, running)

    def can_finish(self, running) -> bool:
        """A part waits for peers that have not come. It has to be stopped, or it waits for ever."""
        gang = self._gangs[running.lease.part.gang]
        return len(gang.running) == running.lease.part.size and not gang.broken

    def broke(self, running, *, guilty: bool = False) -> None:
        gang = self._gangs[running.lease.part.gang]
        gang.guilty |= guilty
        if not gang.broken:
            gang.broken = True
            for slots, each in gang.running:
                self._notice(slots, each)

    def check_judged(self, judged: Judged) -> None:
        if judged.charged:
            self._world.seen["gangs charged"] += 1
            gang = self._gangs.get(judged.gang)
            require(gang and gang.guilty, 9, f"gang {judged.gang} of job {judged.job} paid for a lost peer")

    def _notice(self, slots, running) -> None:
        if (delay := self._world.random.choice((0.001, 0.05, 2, None))) is not None:
            self._world.clock.after(delay, slots.lose_peer, running)
