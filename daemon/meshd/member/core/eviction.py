"""Evicts leases from the devices that are broken or that the owner wants, and from no others."""

from collections.abc import Callable

from meshd.base.effects import Log
from meshd.member.core.events import Effect, Sensed, Vacate
from meshd.member.core.inventory import LocalInventory
from meshd.member.core.leases import LocalLease, LocalLeases
from meshd.member.core.reports import LeaderReporter
from meshd_protocol.fleet import Device

# Nothing can be saved from a broken device, and its items should be running elsewhere within seconds.
FAULT_GRACE = 1.0


class DeviceEvictor:
    def __init__(self, inventory: LocalInventory, leases: LocalLeases, reporter: LeaderReporter) -> None:
        self._inventory = inventory
        self._leases = leases
        self._reporter = reporter
        self._vacated: frozenset[str] = frozenset()

    def evict_unusable(self, owner: Sensed, now: float) -> list[Effect]:
        inventory, effects = self._inventory, list[Effect]()
        for held in [held for held in self._leases.leases.values() if held.devices]:
            effects += self._evict(held, inventory.why_broken, FAULT_GRACE, now)
            effects += self._evict(held, inventory.why_reserved, owner.grace, now)
            if any(map(inventory.why_broken, held.devices)):
                self._leases.abandon_if_stuck(held)
        # A warm runner would keep its memory on a card that the owner has asked for.
        out = inventory.out_of_use(everything=owner.action == "evict")
        newly, self._vacated = out - self._vacated, out
        return [*effects, Vacate(newly)] if newly else effects

    def abandon_stuck(self, now: float) -> list[Effect]:
        """Gives up the leases whose processes have outlived a KILL on a broken device."""
        effects: list[Effect] = []
        for held in [held for held in self._leases.leases.values() if held.abandon_at <= now]:
            lease = held.grant.lease
            self._reporter.add_eviction(held, held.pending.slice(0, 1))
            self._leases.abandon(held)
            effects.append(Log("warning", "a process on a broken device does not die", {"job": lease.job}))
        return effects

    def _evict(
        self, held: LocalLease, why_not: Callable[[Device], str | None], grace: float, now: float
    ) -> list[Effect]:
        reasons = {each.key: why for each in held.devices if (why := why_not(each))}
        if not reasons or not (stops := self._leases.evict([held], grace, now)):
            return []
        fields = {
            "job": held.grant.lease.job,
            "devices": ",".join(reasons),
            "why": next(iter(reasons.values())),
        }
        return [Log("info", "evicting from a device", fields), *stops]
