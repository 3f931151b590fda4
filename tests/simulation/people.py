"""Two people with limits, whose jobs compete. It adds up what they hold without the leader's arithmetic."""

from collections import Counter
from dataclasses import replace

from meshd.base.effects import Log
from meshd.leader.state.lease_states import LeaseState
from meshd_protocol import api
from meshd_protocol.messages import LOGINS_REPORT_SECONDS, Logins, LoginsHeld
from tests.simulation.scripts import Script
from tests.simulation.violation import require

NAMES = ("ada", "bo")


class People:
    def __init__(self, world) -> None:
        self.ready: set[str] = set()
        self._world = world
        self._limits: dict[str, dict[str, float]] = {}
        self._held = Logins().digest
        self._granted: set[str] = set()

    def start(self) -> None:
        for name in NAMES:
            choice = self._world.random.choice
            self._limits[name] = {"cpus": choice((1, 2, 3, 50)), "gpus": choice((0.5, 1, 2))}
            self._add(name)
        self._report()

    def assign(self, script: Script) -> Script:
        """Makes a job someone's, if one item of it is within their limits, and often preemptible."""
        random, job = self._world.random, script.document
        if job.service:
            return script
        changes = {"preemptible": random.random() < 0.6, "priority": random.choice((0, 0, 1))}
        owner, needs = random.choice(NAMES), job.needs
        wanted = {"cpus": needs.cpus, "gpus": needs.gpus or bool(needs.device_count)}
        fits = all(amount * job.gang_size <= self._limits[owner][what] for what, amount in wanted.items())
        return replace(script, document=job.model_copy(update=changes), owner=owner if fits else None)

    def on_logins(self, logins: Logins) -> None:
        """It stands for the bus's supervisor."""
        self._held = logins.digest
        self._report(again=False)

    def after_leader_event(self, state, effects: list) -> None:
        for effect in effects:
            if isinstance(effect, Log) and effect.event == "item preempted":
                self._world.seen["items preempted"] += 1
                record = state.ledger.job(effect.fields["job"])
                require(not record or record.document.preemptible, 24, f"{effect.fields} is not preemptible")
        slots = [slot for member in state.members.values() for slot in member.slots.values()]
        for slot in slots:
            lease, owner = slot.leases[0], slot.job.document.person
            if owner and lease.holding.slot not in self._granted:
                self._granted.add(lease.holding.slot)
                if lease.state is LeaseState.GRANTED:
                    own = [
                        (each.job.document, each.claim) for each in slots if each.job.document.person == owner
                    ]
                    self._check(owner, own, "in the leader's books")

    def check_running(self, owner: str | None) -> None:
        """What really runs. A lost member's items may go on beside their replacements, so that excuses it."""
        world = self._world
        if owner and not world.seen["lost"] and world.seen["elections"] == 1:
            running = (each for daemon in world.daemons for each in daemon.slots.running.values())
            own = [(each.run.job, each.lease.claim) for each in running if each.run.job.person == owner]
            self._check(owner, own, "on the members")

    def _check(self, owner: str, slots: list, where: str) -> None:
        held = Counter()
        for job, claim in slots:
            held["cpus"] += job.needs.cpus
            held["gpus"] += sum(each.millis or 500 for each in claim.devices) / 1000 if claim else 0
        for what, limit in self._limits[owner].items():
            require(held[what] <= limit + 1e-9, 23, f"{owner} holds {held[what]} {what} of {limit} {where}")
            self._world.seen["limits reached"] += held[what] == limit

    def _add(self, name: str) -> None:
        client, limits = self._world.client, self._limits[name]
        change = api.SetUserRequest(
            user=name, max_cpus=limits["cpus"], max_gpus=limits["gpus"], max_priority=1
        )

        def changed(answer: object) -> None:
            if isinstance(answer, dict):
                self.ready.add(name)
            else:
                self._world.clock.after(0.5, self._add, name)

        client.ask(api.AddUserRequest(user=name), lambda _: client.ask(change, changed))

    def _report(self, *, again: bool = True) -> None:
        world = self._world
        for daemon in world.leaders:
            world.bus.send(None, daemon, daemon.tell_leader, LoginsHeld(server="bus", digest=self._held))
        if again:
            world.clock.after(LOGINS_REPORT_SECONDS, self._report)
