"""Adds up claims without the daemons' own arithmetic, on members and in the leader's books."""

from collections import Counter
from collections.abc import Iterable

from meshd.member.core.machine import FAULT_GRACE
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Holding
from meshd_protocol.resources import WHOLE, Claim
from tests.simulation.hardware import VRAM
from tests.simulation.violation import require


def _claim(lease: Holding, job: JobDocument) -> Claim:
    return lease.claim or Claim(millicpus=job.needs.millicpus, memory=job.needs.memory)


def _check_sums(claims: Iterable[Claim], offer, where: str) -> None:
    used = Counter()
    for claim in claims:
        used.update({("millicpus",): claim.millicpus, ("memory",): claim.memory})
        if claim.port:
            used["port", claim.port] += 1
        for each in claim.devices:
            used["millis", each.key] += each.millis
            used["vram", each.key] += VRAM if each.millis == WHOLE else each.memory
    most = {"millicpus": offer.cpus * 1000, "memory": offer.memory, "port": 1, "millis": WHOLE, "vram": VRAM}
    for what, amount in used.items():
        require(amount <= most[what[0]], 17, f"{amount} of {what} {where}")


def check_slots(daemon) -> None:
    running = daemon.slots.running.values()
    _check_sums(
        (_claim(each.lease, each.run.job) for each in running), daemon.host.offer, f"on {daemon.me.name}"
    )
    for each in running:
        for device in each.run.devices:
            now = daemon.probed.get(device.key)
            if now is None or not now.healthy:
                stopped = each.killed_at <= daemon.probed_at + FAULT_GRACE + 1e-6
                require(stopped, 6, f"an item stays on {device.key}, which is broken")
            if device.key in daemon.sensed.availability.devices:
                stopped = each.killed_at <= daemon.sensed_at + daemon.sensed.grace + 1e-6
                require(stopped, 6, f"an item stays on {device.key}, which is its owner's")


def check_grant(world, state, name: str, lease: Holding) -> None:
    job = state.jobs[lease.job].document
    needs, devices = job.needs, lease.claim.devices if lease.claim else []
    if not job.model:
        millis = sum(each.millis for each in devices)
        enough = millis >= needs.gpus * WHOLE and all(each.memory >= needs.vram for each in devices)
        require(enough and bool(devices) == bool(needs.device_count), 17, f"job {lease.job} got {devices}")
    slots = {
        each.holding.slot: _claim(each.holding, state.jobs[each.holding.job].document)
        for each in state.members[name].leases.values()
    }
    offer = next(host.offer for host in world.hosts if host.name == name)
    _check_sums(slots.values(), offer, f"of {name} in the leader's books")
