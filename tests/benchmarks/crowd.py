"""Many members in one process: the real state machine on a real bus, with timers in place of runners.

Run as `python -m tests.benchmarks.crowd URL FIRST COUNT`. A command's last argument is an item's seconds.
"""

import asyncio
import gc
import random
import sys
from functools import partial

from meshd.base.clock import now
from meshd.base.effects import Publish, Tick
from meshd.base.logs import make_logger
from meshd.bus.driver import Driver, open_scope
from meshd.bus.link import BusError, Link
from meshd.config.bus import BusSettings
from meshd.config.fleet import Timings
from meshd.member.core import events
from meshd.member.core.machine import MemberMachine
from meshd.member.devices.survey import Survey
from meshd.store.streams import Store
from meshd_protocol import codec
from meshd_protocol.fleet import Device
from meshd_protocol.job import KNOWN_FIELDS
from meshd_protocol.limits import GIB
from meshd_protocol.messages import Availability, Beacon, DeviceLoad, Incarnation, Load, Offer, Orders
from meshd_protocol.results import ResultBatch
from meshd_protocol.subjects import Subjects

CPUS = 8
# Every fourth member has this many.
GPUS = 4


class Drifting(MemberMachine):
    """Its measurements differ in every heartbeat, as a real machine's do."""

    def handle(self, event, now):
        if isinstance(event, Tick):
            load = Load(memory_available=random.randrange(8 * GIB, 60 * GIB), others_cpu=random.random() / 10)
            event = events.Sensed(Availability(), load, [])
            self.stock.loads = {
                key: DeviceLoad(share=1, utilization=random.random()) for key in self.stock.loads
            }
        return super().handle(event, now)


class StandIn:
    def __init__(self, scope, store, number):
        self._scope, self._store, self._name = scope, store, f"m{number}"
        self._running = {}
        offer = Offer(
            version="1", job_fields=KNOWN_FIELDS, arch="x86_64", cpus=CPUS, memory=64 * GIB, allow_adhoc=True,
            electable=False, labels={"rack": str(number % 10)},
        )  # fmt: skip
        me = Incarnation(name=self._name, id=self._name, start=1)
        self._machine = machine = Drifting(me, offer, store.subjects, Timings())
        self._driver = Driver(scope, lambda: machine.wake_at, lambda: self.feed(Tick()))
        scope.listen(store.subjects.member("lease", self._name), Orders, self.feed)
        self.feed(Tick())
        if number % 4 == 0:
            cards = [Device(backend="cuda", index=at, memory=24 * GIB, share=1) for at in range(GPUS)]
            self.feed(events.Probed(Survey(cards, {}, {})))

    def feed(self, event):
        self._driver.step(self._handle, event)

    def _handle(self, event):
        for effect in self._machine.handle(event, now()):
            self._perform(effect)

    def _perform(self, effect):
        loop = asyncio.get_running_loop()
        match effect:
            case Publish():
                self._driver.send(effect)
            case events.Run():
                seconds = (
                    float(effect.job.command[-1]) * len(effect.grant.lease.items) * random.uniform(0.8, 1.2)
                )
                self._running[effect.grant.lease.id] = loop.call_later(
                    seconds, self._end, effect.grant, seconds
                )
            case events.Stop() if effect.lease in self._running:
                self._running.pop(effect.lease).cancel()
                loop.call_soon(self.feed, events.Progress(effect.lease, ended=True))
            case events.StoreBatch():
                self._scope.start(self._keep(effect.batch))

    def _end(self, grant, seconds):
        lease = grant.lease
        del self._running[lease.id]
        about = {"job": lease.job, "token": lease.token, "lease": lease.id, "member": self._name}
        batch = ResultBatch(
            **about, attempt=grant.attempt, items=lease.items, seconds=seconds, part=lease.part
        )
        self.feed(events.Progress(lease.id, (batch,), ended=True))

    async def _keep(self, batch):
        try:
            ack = await self._store.results.append(
                self._store.subjects.results(batch.token), codec.encode(batch)
            )
        except BusError:
            self.feed(events.NotStored())
        else:
            self.feed(events.Stored(ack.seq))


def _tell_all(members, told, beacon):
    # A member acts only on a new epoch. Passing on the rest would spend the cores that the leader needs.
    if beacon.epoch not in told:
        told.append(beacon.epoch)
        for member in members:
            member.feed(beacon)


async def main(url, first, count):
    link = Link(BusSettings(servers=[url]))
    await link.open()
    async with open_scope(link, make_logger("warning", "text")) as scope:
        store, members = Store(link, Subjects(), link), []
        for number in range(first, first + count):
            members.append(StandIn(scope, store, number))
            await asyncio.sleep(1 / count)
        scope.listen(store.subjects.leader, Beacon, partial(_tell_all, members, []))
        gc.freeze()
        await scope.over


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
