"""What a leader says to one member, and ways to read its answers."""

from meshd.base.effects import Log, Publish
from meshd.member.core.events import Run
from meshd_protocol.job import parse_job
from meshd_protocol.messages import Epoch, Grant, Holding, Incarnation, Orders
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import ResultBatch

ME = Incarnation(name="a", id="a", start=1)
EPOCH = Epoch(number=2, token="e")
BATCH = ResultBatch(job=1, token="t", lease="e-1", member="a", attempt=1, items=Ranges.of([1]), seconds=1)


def orders(serial, **fields):
    return Orders(**{"epoch": EPOCH, "to": ME, "serial": serial} | fields)


def granting(number, slot=None, answers=None, holding=None, **job):
    """Orders number `number`, which grant lease `e-<number>` of item `number`."""
    lease = Holding(
        epoch=EPOCH, number=number, job=1, token="t", slot=slot or f"s{number}", items=Ranges.of([number])
    ).model_copy(update=holding)
    spec = parse_job({"program": "p"} | job).packed()
    return orders(number, grants=[Grant(lease=lease, attempt=1, start=1)], specs={"t": spec}, answers=answers)


def actions(effects):
    return [effect for effect in effects if not isinstance(effect, Publish | Log)]


def started(effects):
    return [effect.grant.lease.id for effect in effects if isinstance(effect, Run)]


def sent(effects):
    return {effect.message.topic: effect.message for effect in effects if isinstance(effect, Publish)}


def listed(effects):
    return [lease.id for lease in sent(effects)["heartbeat"].leases]
