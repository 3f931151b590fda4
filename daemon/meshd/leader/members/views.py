"""A member as selection sees it, put together from its record and its reports."""

from collections import Counter

from meshd.leader.books import Member
from meshd.scheduling.capacity import Capacity
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import KNOWN_FIELDS
from meshd_protocol.messages import Offer

_JOINING = "joining: the leader has not heard all of its report yet"
_KNOWN_FIELDS = frozenset(KNOWN_FIELDS)
_OFFERED = Offer.model_fields.keys() & MemberView.model_fields.keys()
# Copying it is far quicker than filling in a new view's defaults.
_BLANK = MemberView.model_construct(name="")


def joining(member: Member) -> bool:
    heartbeat, inventory = member.heartbeat, member.inventory
    complete = heartbeat and inventory and heartbeat.inventory == inventory.digest
    return member.record.up and not (complete and member.reconciled is not None)


def signature(member: Member) -> object:
    """What a standing is made of. It is far quicker to compare than to make."""
    record, digest = member.record, member.inventory and member.inventory.digest
    facts = record.up, record.cordoned, record.incarnation.start, [*record.marks.values()]
    return facts, digest, member.availability, joining(member)


def standing(member: Member, *, leader: bool) -> MemberView:
    """All that the filter reads, and none of the measurements."""
    record, availability = member.record, member.availability
    fields = {
        "name": member.name,
        "up": record.up,
        "leader": leader,
        "cordoned": record.cordoned,
        "failed": {program: mark.why for program, mark in record.marks.items()},
        "busy": availability.busy,
        "unavailable": _JOINING if joining(member) else availability.unavailable,
    }
    if member.inventory:
        offer = member.inventory.offer
        fields |= {name: getattr(offer, name) for name in _OFFERED}
        fields["unknown_fields"] = sorted(_KNOWN_FIELDS.difference(offer.job_fields))
        fields["devices"] = [
            device.model_copy(update={"unavailable": why})
            if (why := availability.devices.get(device.key))
            else device
            for device in offer.devices
        ]
    return _BLANK.model_copy(update=fields)


def claimed(member: Member, room: Capacity | None = None) -> MemberView:
    """Its view, with what its slots claim, or with what `room` has claimed."""
    room, view = room or member.room, member.view
    replicas = [slot for slot in member.slots.values() if slot.job.document.service]
    on_device = Counter(each.key for slot in replicas for each in slot.claim.devices)
    devices = [
        device.model_copy(
            update={
                "claimed": room.vram[key],
                "claimed_millis": room.millis[key],
                "replicas": on_device[key],
            }
        )
        if room.vram[key := device.key] or room.millis[key]
        else device
        for device in view.devices
    ]
    claims = {"cpus_claimed": room.used_millicpus / 1000, "memory_claimed": room.used_memory}
    return view.model_copy(update={"devices": devices, "replicas": len(replicas), **claims})
