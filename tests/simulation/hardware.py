"""The machines of a fleet. The first can run any item by itself."""

from random import Random

from meshd_protocol.fleet import Device
from meshd_protocol.job import KNOWN_FIELDS
from meshd_protocol.limits import GIB
from meshd_protocol.messages import Offer

PROGRAMS = ("p", "q")
# Every machine offers it, and none has a defect in it.
SERVER = "server"
VRAM = 8 * GIB
PORTS = (20000, 20019)


def random_offer(random: Random, number: int) -> Offer:
    programs = random.choice((PROGRAMS, PROGRAMS[:1])) if number else PROGRAMS
    return Offer(
        version="1",
        job_fields=KNOWN_FIELDS,
        address=f"10.0.0.{number + 1}",
        arch="x86_64",
        cpus=random.randint(1, 3) if number else 2,
        memory=16 * GIB,
        allow_adhoc=True,
        programs=[*programs, SERVER],
        engines=["llama.cpp"],
        rpc=True,
        ports=PORTS,
    )


def random_devices(random: Random, number: int) -> list[Device]:
    return [
        Device(backend="cuda", index=index, uuid=f"GPU-{number}-{index}", memory=VRAM)
        for index in range(random.randint(0, 3) if number else 2)
    ]
