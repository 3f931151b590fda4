"""Random jobs, each with a script of what its items do."""

from dataclasses import dataclass
from random import Random

from meshd_protocol.job import JobDocument
from tests.simulation.hardware import PROGRAMS, SERVER, VRAM

# Seconds an item, and the most items.
_SIZES = ((0.005, 80), (0.1, 24), (1.5, 10), (5, 3), (12, 2))
_DEVICE_NEEDS = (
    {"gpus": 1},
    {"gpus": 2},
    {"gpus": 0.5},
    {"gpus": 0.3},
    {"vram": VRAM // 3},
    {"devices": ["m0:cuda:1"]},
)


@dataclass(frozen=True)
class Script:
    document: JobDocument
    seconds: float
    hopeless: frozenset[int]
    flaky: frozenset[int]
    # The item that takes its member down.
    poison: int | None
    owner: str | None = None
    # How many items its writer appends, if it is open.
    appended: int = 0

    @property
    def total(self) -> int:
        return self.document.total + self.appended

    def succeeds(self, item: int, start: int) -> bool:
        return item not in self.hopeless and (start > 1 or item not in self.flaky)


def random_script(
    random: Random, name: str, hosts: list, kinds: set[str], *, poisoned: bool = False
) -> Script:
    """The job fits `hosts` when they are well and have nothing else to do."""

    def sometimes(chance: float, value: object) -> object:
        return value if random.random() < chance else None

    exclusive = "no_overlap" in kinds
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
    if "devices" in kinds and random.random() < 0.6:
        fields["needs"] = {"cpus": 0.5} | random.choice(_DEVICE_NEEDS)
    if "gangs" in kinds and random.random() < 0.6:
        able = _able(hosts, fields["program"], fields["needs"] or {})
        count, seconds = min(count, 4), max(seconds, 1.5)
        fields |= {"gang": random.randint(min(2, able), able), "count": count}
    if "uploads" in kinds and random.random() < 0.8:
        fields["send"] = [{"path": "data", "sha256": random.choice("aab") * 64}]
    if "uploads" in kinds and random.random() < 0.3:
        fields |= {"count": None, "inputs": ["x" * (5000 // count)] * count}
    elif "open" in kinds and random.random() < 0.7:
        # With the key, a repeated submission cannot make a second job that nobody closes.
        fields |= {"count": None, "open": True, "idempotency_key": name}
    document = JobDocument.model_validate({key: value for key, value in fields.items() if value is not None})
    hopeless, flaky = (
        frozenset(random.choices(range(count), k=random.choice((0, 0, 1, 3)))) for _ in range(2)
    )
    poison = random.randrange(count) if poisoned else None
    return Script(document, seconds, hopeless, flaky, poison, appended=count * document.open)


def random_service(random: Random, name: str, hosts: list, kinds: set[str]) -> Script:
    # With the key, a repeated submission cannot make a second service that takes this one's room.
    fields = {"name": name, "idempotency_key": name, "grace": random.choice((0.2, 2))}
    fields["no_overlap"] = "no_overlap" in kinds
    needs, shape = {"cpus": 0.5}, random.choice(sorted(kinds & {"services", "devices", "gangs"}))
    if shape == "gangs":
        fields |= {"program": SERVER, "replicas": random.randint(1, 2), "gang": random.randint(1, len(hosts))}
    elif shape == "devices" and random.random() < 0.6:
        vram = VRAM * sum(len(host.devices) for host in hosts)
        figures = {"layers": 32, "layer_bytes": int(vram * random.choice((0.1, 0.4, 0.7))) // 32}
        rest = dict.fromkeys(("kv_bytes_per_layer", "output_bytes", "device_overhead", "ram"), 1 << 20)
        fields["model"] = {"engine": "llama.cpp", "path": "/m.gguf", "distributed": True} | figures | rest
    else:
        needs |= {"gpus": 0.5} if shape == "devices" else {}
        fields |= {"program": SERVER, "replicas": random.randint(1, 4)}
    flaky = frozenset(random.choices(range(2), k=random.choice((0, 1, 2))))
    document = JobDocument.model_validate(fields | {"needs": needs})
    return Script(document, random.choice((0.05, 1.5)), frozenset(), flaky, None)


def _able(hosts: list, program: str, needs: dict) -> int:
    if "devices" in needs:
        return 1
    return sum(
        program in host.offer.programs
        and host.offer.cpus >= needs.get("cpus", 1)
        and len(host.devices) >= needs.get("gpus", "vram" in needs)
        for host in hosts
    )
