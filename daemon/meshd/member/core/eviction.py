"""Clears the devices that are broken or that the owner wants, and no others."""

from collections.abc import Callable

from meshd.base.effects import Log
from meshd.member.core.events import Effect, Sensed, Vacate
from meshd.member.core.holdings import Held, LocalLeases
from meshd.member.core.reports import Reporter
from meshd.member.core.stock import LocalInventory
from meshd_protocol.fleet import Device

# Nothing can be saved from a broken device, and its items should be running elsewhere within seconds.
FAULT_GRACE = 1.0
# A process can hang in a broken device's driver, where even KILL does not end it.
_DYING_SECONDS = 2.0


class DeviceEvictor:
    def __init__(self, stock: LocalInventory, holdings: LocalLeases, reporter: Reporter) -> None:
        self._stock = stock
        self._holdings = holdings
        self._reporter = reporter
        self._vacated: frozenset[str] = frozenset()

    def clear(self, owner: Sensed, now: float) -> list[Effect]:
        stock, effects = self._stock, list[Effect]()
        for held in [held for held in self._holdings.leases.values() if held.devices]:
            effects += self._evict(held, stock.broken, FAULT_GRACE, now)
            effects += self._evict(held, stock.kept, owner.grace, now)
            # A `no_overlap` item has to be seen to be gone.
            if (
                any(map(stock.broken, held.devices))
                and self._holdings.running(held)
                and not held.job.no_overlap
            ):
                held.abandon_at = held.killed_at + _DYING_SECONDS
        # A warm runner would keep its memory on a card that the owner has asked for.
        out = stock.out_of_use(everything=owner.action == "evict")
        newly, self._vacated = out - self._vacated, out
        return [*effects, Vacate(newly)] if newly else effects

    def abandon_stuck(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        for held in [held for held in self._holdings.leases.values() if held.abandon_at <= now]:
            lease = held.grant.lease
            self._reporter.evicted(lease, held.pending.slice(0, 1))
            self._holdings.abandon(held)
            effects.append(Log("warning", "a process on a broken device does not die", {"job": lease.job}))
        return effects

    def _evict(
        self, held: Held, why_not: Callable[[Device], str | None], grace: float, now: float
    ) -> list[Effect]:
        reasons = {each.key: why for each in held.devices if (why := why_not(each))}
        if not reasons or not (stops := self._holdings.evict([held], grace, now)):
            return []
        fields = {
            "job": held.grant.lease.job,
            "devices": ",".join(reasons),
            "why": next(iter(reasons.values())),
        }
        return [Log("info", "evicting from a device", fields), *stops]
