"""What members have to give a model, the layouts made of it, and the interface of an engine's planner."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import ClassVar

from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.placement import ModelSpec
from meshd_protocol.resources import WHOLE, capability
from meshd_protocol.units import format_size

# Stands for memory of unknown size, which rejects nothing.
UNKNOWN = 2**61


@dataclass(slots=True)
class Card:
    """One device's memory, in bytes, as placement sees it."""

    device: Device
    unified: bool
    total: int
    free: int
    # Less than `free` where memory is unified and RAM is the tighter of the two.
    usable: int


@dataclass(slots=True)
class MemberResources:
    """What one member has free for one job."""

    member: MemberView
    # Where it came in the members given, which breaks ties.
    order: int
    # Without it, the member can only be a subordinate of llama.cpp.
    has_engine: bool
    ram: int
    # The devices that the job may use, by backend, freest first.
    pools: dict[str, list[Card]]


@dataclass(slots=True)
class MemberShare:
    """One member's part of a placement. The lists follow `cards`."""

    host: MemberResources
    cards: Sequence[Card]
    vram: Sequence[int]
    # Without the VRAM that unified memory adds to it.
    ram: int
    layers: Sequence[int] = ()
    output: Card | None = None
    # Of vLLM's pipeline.
    stages: int = 1

    @property
    def ram_claim(self) -> int:
        claim = self.ram
        for card, vram in zip(self.cards, self.vram, strict=True):
            if card.unified:
                claim += vram
        return claim


# The main's share, then its subordinates'.
Layout = list[MemberShare]


def free_resources(
    job: JobDocument, model: ModelSpec, members: Iterable[MemberView]
) -> list[MemberResources]:
    """What is free on each member that could take part in the model."""
    needs, found = job.needs, []
    least = capability(needs.compute_capability)
    chosen = set(needs.devices)
    # For vLLM, needs.vram is the need of the whole model.
    min_memory = needs.vram if model.engine == "llama.cpp" else 0
    own_ram = base_ram(job, model)
    for order, member in enumerate(members):
        has_engine = member.engines is None or model.engine in member.engines
        if not (has_engine or (member.rpc and model.engine == "llama.cpp")) or not has_cpus(job, member):
            continue
        host = MemberResources(member, order, has_engine, free_ram(member), {})
        for device in member.devices:
            if (
                device.healthy
                and not device.unavailable
                and (not needs.backends or device.backend in needs.backends)
                and (device.backend != "tpu" or model.engine == "vllm")
                and (least is None or (capability(device.compute_capability) or (-1, 0)) >= least)
                and (device.memory is None or device.memory >= min_memory)
                and (not chosen or f"{member.name}:{device.key}" in chosen)
            ):
                host.pools.setdefault(device.backend, []).append(card_of(device, member))
        for backend, cards in host.pools.items():
            cards.sort(key=attrgetter("free"), reverse=True)
            host.pools[backend] = within_ram(cards, host.ram - own_ram)
        found.append(host)
    return found


def base_ram(job: JobDocument, model: ModelSpec) -> int:
    """What the main claims of RAM when every layer is on a device."""
    return max(job.needs.memory, model.ram or 0)


def has_cpus(job: JobDocument, member: MemberView) -> bool:
    return member.cpus is None or round((member.cpus - member.cpus_claimed) * 1000) >= job.needs.millicpus


def card_of(device: Device, member: MemberView) -> Card:
    total = member.memory if device.memory is None and device.unified else device.memory
    if total is None:
        # Nothing can be counted against it, so it goes to one model at a time.
        free = 0 if device.claimed or device.claimed_millis else UNKNOWN
        return Card(device, device.unified, UNKNOWN, free, free)
    total = max(0, total - device.driver_memory)
    claimed = max(device.claimed, total * device.claimed_millis // WHOLE)
    others = device.others_memory
    if others is None:
        others = max(0, (device.memory_used or 0) - claimed)
    free = max(0, total - claimed - max(others, device.reserved))
    return Card(device, device.unified, total, free, free)


def free_ram(member: MemberView) -> int:
    """The RAM that a member can give. The two limits overlap: `memory_available` lacks what claims use."""
    free = UNKNOWN if member.memory_available is None else member.memory_available
    if member.memory is None:
        return free
    unified = sum([device.claimed for device in member.devices if device.unified])
    return max(0, min(free, member.memory - max(member.memory_claimed, unified)))


def within_ram(cards: Iterable[Card], spare: int) -> list[Card]:
    """The same devices, with the unified ones sharing `spare` bytes of RAM."""
    limited = []
    for card in cards:
        if card.unified:
            card = replace(card, usable=max(0, min(card.free, spare)))
            spare -= card.usable
        limited.append(card)
    return limited


def usable(cards: Iterable[Card]) -> int:
    return sum([card.usable for card in cards])


class Planner(ABC):
    """Finds the ways to lay one model out over some members, for one engine."""

    # The options of `ModelSpec` that let the engine try more rungs, which a shortfall may suggest.
    options: ClassVar[tuple[str, ...]]

    def __init__(self, job: JobDocument, model: ModelSpec, hosts: Sequence[MemberResources]) -> None:
        self._job = job
        self._model = model
        self._hosts = hosts
        # How many devices the job insists on, or 0.
        self._count = len(set(job.needs.devices)) or int(job.needs.gpus)

    @abstractmethod
    def layouts(self) -> list[Layout]:
        """The layouts of the first rung that has any, on the engine's ladder in docs/models.md."""

    @abstractmethod
    def explain(self) -> Iterator[str]:
        """Clauses that say why there is no layout. At least one of the members offers the engine."""

    def _explain_count(self) -> Iterator[str]:
        needs = self._job.needs
        if needs.devices:
            yield "each of needs.devices has to take a part"
        elif needs.gpus >= 1:
            yield f"needs.gpus asks for exactly {format_devices(int(needs.gpus))} of one member"


def format_usable(size: int, cards: Sequence[Card], host: MemberResources) -> str:
    return f"{format_size(size)} usable ({host.member.name}, {format_devices(len(cards))})"


def format_devices(count: int) -> str:
    return "1 device" if count == 1 else f"{count} devices"
