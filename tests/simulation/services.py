"""Once the faults are over, each service has to come back to strength. Only then is it cancelled."""

from meshd_protocol import api
from tests.simulation.violation import require


def cancel_restored(world, leader) -> None:
    for job in leader.state.jobs.values():
        if job.document.service and not job.record.outcome and _restored(world, leader, job):
            world.seen["services restored"] += 1
            world.client.cancelled.add(job.document.name)
            world.client.ask(api.CancelRequest(job=job.id))


def _restored(world, leader, job) -> bool:
    """Each replica runs once, with all its parts, and the endpoints lead there."""
    running = [
        (daemon, each)
        for daemon in world.daemons
        for each in daemon.slots.running.values()
        if each.lease.token == job.record.admitted.token
    ]
    serving, parts = [], 0
    for daemon, each in running:
        if each.ready and not each.stopping:
            serving.append((each.item, f"{daemon.host.offer.address}:{each.lease.claim.port}"))
            parts += each.lease.part.size if each.lease.part else 1
    listed = [
        (each.index, each.url.split("/")[2]) for each in leader.workloads[job].endpoints() if each.ready
    ]
    require(len(dict(listed)) == len(listed), 19, f"job {job.id} has endpoints {listed}")
    whole = [item for item, _ in sorted(serving)] == list(range(job.document.total))
    return whole and parts == len(running) and sorted(listed) == sorted(serving)
