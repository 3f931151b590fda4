"""A member and its devices in words, for `members` and `top`."""

from meshd_protocol.claims import WHOLE
from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.units import format_size


def state(member: MemberView) -> str:
    states = {"up": member.up, "down": not member.up, "leader": member.leader, "cordoned": member.cordoned}
    return ",".join(name for name, holds in states.items() if holds)


def cpus(member: MemberView) -> str | None:
    return None if member.cpus is None else f"{member.cpus_claimed:g}/{member.cpus:g}"


def devices(member: MemberView) -> str | None:
    return f"{sum(map(claimed, member.devices))}/{len(member.devices)}" if member.devices else None


def faults(member: MemberView) -> list[str]:
    return [
        *(f"{device.key} is {device_note(device)}" for device in member.devices if not device.healthy),
        *(f"{backend} probe: {why}" for backend, why in member.device_errors.items()),
        *(f"{program} failed here: {why}" for program, why in member.failed.items()),
    ]


def claimed(device: Device) -> bool:
    return bool(device.claimed or device.claimed_millis)


def device_claim(device: Device) -> str | None:
    if device.claimed_millis == WHOLE:
        return "all"
    if device.claimed:
        return format_size(device.claimed)
    return percent(device.claimed_millis / WHOLE) if device.claimed_millis else None


def device_note(device: Device) -> str:
    if not device.healthy:
        return f"unhealthy: {device.problem or 'no reason given'}"
    return "; ".join(filter(None, (device.unavailable, device.problem and f"degraded: {device.problem}")))


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def size(count: int | None) -> str | None:
    return None if count is None else format_size(count)
