"""Describes members and their devices, for `members`, `devices` and `top`."""

from collections.abc import Iterable

from meshd.cli.terminal import print_table
from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.resources import WHOLE
from meshd_protocol.units import format_size


def member_state(member: MemberView) -> str:
    states = {"up": member.up, "down": not member.up, "leader": member.leader, "cordoned": member.cordoned}
    return ",".join(name for name, holds in states.items() if holds)


def cpu_claims(member: MemberView) -> str | None:
    return None if member.cpus is None else f"{member.cpus_claimed:g}/{member.cpus:g}"


def device_claims(member: MemberView) -> str | None:
    return f"{sum(map(is_claimed, member.devices))}/{len(member.devices)}" if member.devices else None


def faults(member: MemberView) -> list[str]:
    return [
        *(f"{device.key} is {_device_note(device)}" for device in member.devices if not device.healthy),
        *(f"{backend} probe: {why}" for backend, why in member.device_errors.items()),
        *(f"{program} failed here: {why}" for program, why in member.failed.items()),
    ]


def is_claimed(device: Device) -> bool:
    return bool(device.claimed or device.claimed_millis)


def _device_claim(device: Device) -> str | None:
    if device.claimed_millis == WHOLE:
        return "all"
    if device.claimed:
        return format_size(device.claimed)
    return percent(device.claimed_millis / WHOLE) if device.claimed_millis else None


def _device_note(device: Device) -> str:
    if not device.healthy:
        return f"unhealthy: {device.problem or 'no reason given'}"
    return "; ".join(filter(None, (device.unavailable, device.problem and f"degraded: {device.problem}")))


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def size(count: int | None) -> str | None:
    return None if count is None else format_size(count)


def print_members(every: list[MemberView]) -> None:
    heading = ("MEMBER", "STATE", "SLOTS", "CPUS", "MEMORY", "DEVICES", "ARCH", "VERSION", "PROGRAMS", "NOTE")
    rows: list[tuple[object, ...]] = [heading]
    for member in every:
        notes = [member.busy and f"busy: {member.busy}", member.unavailable, *faults(member)]
        if member.unknown_sensors:
            notes.append(f"unknown sensors: {', '.join(member.unknown_sensors)}")
        programs = [*member.programs, *(member.engines or ())]
        if member.up and member.allow_adhoc:
            programs.append("(ad hoc)")
        room = (member.slots, cpu_claims(member), size(member.memory), device_claims(member))
        offer = (member.arch, member.version, ",".join(programs) or None)
        rows.append((member.name, member_state(member), *room, *offer, "; ".join(filter(None, notes))))
    print_table(rows)


def print_devices(every: list[MemberView]) -> None:
    rows = []
    for member in every:
        for device in member.devices:
            memory = size(device.memory), _device_claim(device), size(device.memory_used)
            load, note = percent(device.utilization), _device_note(device)
            rows.append((f"{member.name}:{device.key}", device.name or None, *memory, load, note))
    if rows:
        print()
        print_table([("DEVICE", "NAME", "MEMORY", "CLAIMED", "USED", "LOAD", "NOTE"), *rows])


def print_local_devices(member: str, devices: Iterable[Device]) -> None:
    """Prints devices as a probe of this machine finds them, with no fleet's claims."""
    heading = ("DEVICE", "NAME", "MEMORY", "USED", "BUSY", "SHARE", "CAPABILITY", "HEALTH")
    rows: list[tuple[object, ...]] = [heading]
    for device in devices:
        memory = size(device.memory) or "unknown"
        if device.unified:
            memory += ", unified"
        if device.reserved:
            memory += f", {size(device.reserved)} reserved"
        use = (size(device.memory_used), percent(device.utilization), percent(device.share))
        state = "degraded" if device.healthy else "unhealthy"
        health = f"{state}: {device.problem}" if device.problem else "ok"
        known = (fact or "unknown" for fact in (device.name, memory, *use))
        rows.append((f"{member}:{device.key}", *known, device.compute_capability, health))
    print_table(rows)
