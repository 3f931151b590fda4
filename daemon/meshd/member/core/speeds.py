"""A member's measured item times, by program."""

_MOST_PROGRAMS = 64
_WEIGHT_OF_NEW = 0.3
_NOTABLE_RATIO = 1.2


class Speeds:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._published: dict[str, float] = {}

    def add(self, program: str, item_seconds: float) -> None:
        earlier = self._seconds.pop(program, item_seconds)
        self._seconds[program] = max(1e-9, earlier + _WEIGHT_OF_NEW * (item_seconds - earlier))
        if len(self._seconds) > _MOST_PROGRAMS:
            del self._seconds[next(iter(self._seconds))]

    @property
    def changed(self) -> bool:
        return any(
            not 1 / _NOTABLE_RATIO < self._published.get(program, 0) / seconds < _NOTABLE_RATIO
            for program, seconds in self._seconds.items()
        )

    def publish(self) -> dict[str, float]:
        self._published = dict(self._seconds)
        return self._published
