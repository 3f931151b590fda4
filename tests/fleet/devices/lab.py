"""A fleet with made-up accelerators, and items that say what they were shown."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.fleet.harness import Fleet, Json, is_running, wait_until
from tests.fleet.programs import shell
from tests.hardware.machine import GIB, Machine, card

CARDS = [
    card("slow", capability=[7, 5]),
    card("fast", capability=[12, 0]),
    card("split", capability=[8, 0], slices=[{"uuid": f"MIG-{n}", "memory": 5 * GIB} for n in (1, 2)]),
]
# NPUs 0 to 7 share adapters in fours, 8 to 11 have one each, and 12 to 15 have no mapping.
ADAPTERS = {str(n): ["enps0", "enps2"] if n < 4 else ["enps1", "enps3"] for n in range(8)}
ADAPTERS |= {str(8 + n): [f"eth{n + 1}"] for n in range(4)}
ALL_ADAPTERS = {name for names in ADAPTERS.values() for name in names}

_HOLD = '(env; echo PID=$$) > "$0/new$$"; mv "$0/new$$" "$0/$$.env"; exec sleep 600'


@dataclass(frozen=True)
class Held:
    """A job whose items run until they are stopped. One charged attempt would fail an item."""

    id: int
    folder: Path

    def runs(self) -> list[dict[str, str]]:
        """The environment of every start so far."""
        texts = (path.read_text() for path in self.folder.glob("*.env"))
        return [dict(line.partition("=")[::2] for line in text.splitlines()) for text in texts]

    def running(self) -> list[dict[str, str]]:
        return [run for run in self.runs() if is_running(int(run["PID"]))]

    def shown(self, variable: str) -> list[str]:
        return sorted(run[variable] for run in self.running())

    def wait_for(self, count: int) -> list[dict[str, str]]:
        return wait_until(lambda: len(runs := self.running()) >= count and runs, f"{count} items to run")

    def wait_until_shown(self, variable: str, *values: str) -> None:
        wait_until(lambda: self.shown(variable) == sorted(values), f"items with {variable} in {values}")


def join(fleet: Fleet, name: str, machine: Machine, **config: object) -> None:
    usual = fleet.env
    fleet.env = usual | machine.env
    fleet.add(name, host_root=machine.root, **config)
    fleet.env = usual


def hold(fleet: Fleet, needs: Json, **document: object) -> Held:
    folder = Path(tempfile.mkdtemp(dir=fleet.folder))
    return Held(fleet.submit(**shell(_HOLD, folder), needs=needs, attempts=1, **document), folder)


def on(runs: list[dict[str, str]], variable: str, value: str) -> int:
    """The process of the one run that was shown this."""
    (pid,) = (int(run["PID"]) for run in runs if run[variable] == value)
    return pid


class Lab:
    """`desk` has NVIDIA cards, and `rack` has NPUs and AMD cards.

    They are also the two hosts of a TPU slice. `boss` leads at first, and its probe hangs.
    """

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.boss, self.desk, self.rack = (Machine(fleet.folder / name) for name in ("boss", "desk", "rack"))
        self.boss.nvidia(hang=True)
        self.mend()
        join(fleet, "boss", self.boss, devices={"timeout": 1, "period": 60})
        fleet.wait_up("boss")
        for name, machine, worker, config in (
            (
                "desk",
                self.desk,
                1,
                {
                    "programs": {"getenv": {"function": "os:getenv"}},
                    "devices": {"reserve": {"cuda:0": "4GiB"}},
                },
            ),
            ("rack", self.rack, 0, {"devices": {"adapters": ADAPTERS}}),
        ):
            machine.tpu(4)
            machine.env |= {"TPU_ACCELERATOR_TYPE": "v4-16", "TPU_NAME": "pod", "TPU_WORKER_ID": str(worker)}
            join(fleet, name, machine, **config)
        fleet.wait_up("desk", "rack")

    def mend(self) -> None:
        self.desk.nvidia(*CARDS)
        self.rack.amd(2)
        self.rack.ascend(range(16))
        self.rack.adapters("up", *ALL_ADAPTERS)

    def devices(self, member: str) -> dict[str, Json]:
        return {
            f"{each['backend']}:{each['index']}": each for each in self.fleet.members()[member]["devices"]
        }

    def wait_until_free(self) -> None:
        def free() -> bool:
            devices = [each for member in self.fleet.members().values() for each in member["devices"]]
            taken = ("problem", "unavailable", "claimed", "claimed_millis")
            return len(devices) == 30 and not any(each[field] for each in devices for field in taken)

        wait_until(free, "every device to be healthy and free")

    def hold(self, needs: Json, **document: object) -> Held:
        return hold(self.fleet, needs, **document)

    def leased(self, job: Held) -> int:
        return self.fleet.status(job.id)["running"]
