"""The interface of an engine's planner, and the parts of a shortfall that all engines share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from meshd.serving.placement.supply import Card, Layout, MemberResources
from meshd_protocol.job import JobDocument
from meshd_protocol.placement import ModelSpec
from meshd_protocol.units import format_size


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
