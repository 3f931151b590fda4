"""How much of the store each person uses. What several of their jobs need counts once."""

from collections import Counter
from collections.abc import Iterable, Mapping


class StoredBytes:
    def __init__(self) -> None:
        self.by_person: Counter[str] = Counter()
        # By person and token: its size, and how many of their jobs need it.
        self._sizes: dict[tuple[str, str], int] = {}
        self._jobs: Counter[tuple[str, str]] = Counter()

    def add(self, person: str | None, sizes: Mapping[str, int]) -> None:
        """Counts a job, with the size of each token that it needs."""
        if person:
            for token, size in sizes.items():
                self._jobs[person, token] += 1
                self.resize(person, token, max(size, self._sizes.get((person, token), 0)))

    def resize(self, person: str | None, token: str, size: int) -> None:
        if person:
            self.by_person[person] += size - self._sizes.get((person, token), 0)
            self._sizes[person, token] = size

    def remove(self, person: str | None, tokens: Iterable[str]) -> None:
        if person:
            for key in ((person, token) for token in tokens):
                self._jobs[key] -= 1
                if not self._jobs[key]:
                    del self._jobs[key]
                    self.by_person[person] -= self._sizes.pop(key)
