"""An owner takes one GPU back, by using it or by asking, on a workstation with two made-up cards."""

import pytest

from tests.fleet.harness import PATIENCE, Fleet, is_running, wait_until
from tests.fleet.programs import shell
from tests.hardware.machine import GIB, KFD, Machine

_ITEM = 'echo $$ $MESHD_ATTEMPT > "$0.$MESHD_START"; exec sleep 1000'


def started(fleet: Fleet, name: str, start: int = 1) -> int:
    """The process id of that start of the item, which must be on its first attempt."""
    path = fleet.folder / f"{name}.{start}"
    pid, attempt = wait_until(lambda: path.exists() and path.read_text(), path.name, 2 * PATIENCE).split()
    assert attempt == "1"
    return int(pid)


def reasons(fleet: Fleet) -> list[str | None]:
    return [device["unavailable"] for device in fleet.members()["ws"]["devices"]]


@pytest.fixture
def machine(fleet, host) -> Machine:
    """Its member runs an item named `0` on the first card, `1` on the second, and `cpu` on neither."""
    (machine := Machine(host.root)).amd(2)
    owner = {"policy": "workstation", "on_busy": "evict", "busy_after": 0, "calm_after": 0}
    fleet.start("ws", cpus=3, host_root=host.root, owner=owner, devices={"period": 0.2})
    for name, needs in {"0": {"devices": ["ws:rocm:0"]}, "1": {"devices": ["ws:rocm:1"]}, "cpu": {}}.items():
        fleet.submit(**shell(_ITEM, fleet.folder / name), needs=needs, attempts=1)
    return machine


def test_an_item_leaves_the_gpu_that_the_owner_starts_to_use_and_no_other(fleet, machine):
    def hold(card: int, size: int) -> None:
        machine.write(f"{KFD}/proc/1/vram_{1000 + card}", size)
        machine.write(f"sys/class/drm/renderD{128 + card}/device/mem_info_vram_used", size)

    pids = {name: started(fleet, name) for name in ("0", "1", "cpu")}
    hold(0, GIB)
    hold(1, 8 * GIB)
    wait_until(lambda: not is_running(pids["1"]), "the item to be evicted")
    assert wait_until(lambda: any(found := reasons(fleet)) and found, "the reason") == [
        None,
        "in use by its owner (others' vram 8 GiB)",
    ]
    hold(1, 0)
    started(fleet, "1", start=2)
    assert is_running(pids["0"])
    assert is_running(pids["cpu"])


@pytest.mark.thorough
def test_a_device_is_paused_with_the_bus_down_and_stays_so_across_a_restart(fleet, machine):
    daemon = fleet.daemons["ws"]
    config = "--config", daemon.config_file
    pids = {name: started(fleet, name) for name in ("0", "1", "cpu")}
    fleet.bus.kill()
    assert "it has rocm:0, rocm:1" in fleet.cli("pause", "--device", "cuda:0", *config, code=2).stderr
    assert "ws:rocm:0 is paused for 1h" in fleet.cli("pause", "--device", 0, "--for", "1h", *config).stderr
    wait_until(lambda: not is_running(pids["0"]), "the item to be evicted")
    assert is_running(pids["1"])
    assert is_running(pids["cpu"])

    daemon.kill()
    fleet.bus.start()
    daemon.start()
    fleet.wait_up("ws")
    wait_until(lambda: reasons(fleet) == ["paused by its owner", None], "the pause to be restored")
    assert "paused by its owner" in fleet.cli("explain", 1).text
    assert "ws:rocm:0 is resumed" in fleet.cli("resume", "--device", "ws:rocm:0", *config).stderr
    wait_until(lambda: fleet.status(1)["running"], "the item to be placed again")
