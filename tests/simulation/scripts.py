"""Random jobs, each with a script of what its items do."""

from dataclasses import dataclass
from random import Random

from meshd_protocol.job import JobDocument

PROGRAMS = ("p", "q")
# Seconds an item, and the most items.
_SIZES = ((0.005, 80), (0.1, 24), (1.5, 10), (5, 3), (12, 2))


@dataclass(frozen=True)
class Script:
    document: JobDocument
    seconds: float
    hopeless: frozenset[int]
    flaky: frozenset[int]
    # The item that takes its member down.
    poison: int | None

    def succeeds(self, item: int, start: int) -> bool:
        return item not in self.hopeless and (start > 1 or item not in self.flaky)


def random_script(random: Random, name: str, *, poisoned: bool, exclusive: bool) -> Script:
    def sometimes(chance: float, value: object) -> object:
        return value if random.random() < chance else None

    # Only an item that outlasts its member's silence can be caught running twice.
    seconds, most = random.choice(_SIZES[-2:] if exclusive else _SIZES)
    count = random.randint(1, most)
    fields = {
        "name": name,
        "program": random.choice(PROGRAMS),
        "count": count,
        "attempts": random.choice((1, 2, 3, 3)),
        "grace": random.choice((0.2, 2)),
        "needs": sometimes(0.2, {"cpus": 2}),
        "no_overlap": sometimes(1 if exclusive else 0.15, True),
        "priority": sometimes(0.2, 1),
        "user": sometimes(0.4, random.choice(("ada", "bo"))),
        "max_parallel": sometimes(0.15, random.randint(1, 3)),
        "max_failures": sometimes(0.1, random.randint(0, 2)),
        "deadline": sometimes(0.1, random.uniform(1, 10)),
        "idempotency_key": sometimes(0.2, name),
    }
    document = JobDocument.model_validate({key: value for key, value in fields.items() if value is not None})
    hopeless, flaky = (
        frozenset(random.choices(range(count), k=random.choice((0, 0, 1, 3)))) for _ in range(2)
    )
    return Script(document, seconds, hopeless, flaky, random.randrange(count) if poisoned else None)
