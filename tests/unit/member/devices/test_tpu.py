import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from meshd.member.devices.probes.tpu import TpuProbe
from meshd_protocol.tpu import SliceType, generation_of
from tests.hardware.machine import GIB, Machine

FOLDER = "/computeMetadata/v1/instance/attributes"


class Metadata(ThreadingHTTPServer):
    """On loopback. An answer is a status and a body; None never comes."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Attributes)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked: list[str] = []
        self.closing = threading.Event()
        self.answers = {
            "accelerator-type": (200, "v4-16"),
            "instance-id": (200, "pod-a"),
            "agent-worker-number": (200, "0"),
        }


class Attributes(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.server.asked.append(name := self.path.removeprefix(f"{FOLDER}/"))
        if (answer := self.server.answers.get(name, (404, "no"))) is None:
            self.server.closing.wait()
            return
        self.send_response(answer[0] if self.headers["Metadata-Flavor"] == "Google" else 403)
        self.send_header("Location", f"{FOLDER}/elsewhere")
        self.end_headers()
        self.wfile.write(answer[1].encode())

    def log_message(self, *_: object) -> None:
        pass


@pytest.fixture
def metadata() -> Iterator[Metadata]:
    with Metadata() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("text", "name", "chips", "a_host", "hosts"),
    [
        ("v2-8", "TPU-V2", 4, 4, 1),
        ("v4-8", "TPU-V4", 4, 4, 1),
        ("v4-16", "TPU-V4", 8, 4, 2),
        ("v5p-4096", "TPU-V5P", 2048, 4, 512),
        ("v5litepod-1", "TPU-V5LITEPOD", 1, 1, 1),
        ("v5litepod-8", "TPU-V5LITEPOD", 8, 8, 1),
        ("v6e-8", "TPU-V6E", 8, 8, 1),
        ("v6e-16", "TPU-V6E", 16, 4, 4),
        ("tpu7x-16", "TPU-V7X", 8, 4, 2),
        ("v7x-16", "TPU-V7X", 8, 4, 2),
    ],
)
def test_a_type_gives_the_name_the_chips_and_the_hosts(
    machine: Machine, text: str, name: str, chips: int, a_host: int, hosts: int
):
    kind = SliceType.parse(text)
    assert (kind.chips, kind.chips_a_host, kind.hosts) == (chips, a_host, hosts)
    machine.tpu(1)
    assert TpuProbe(machine.host(TPU_ACCELERATOR_TYPE=text)).read().samples[0].name == name


@pytest.mark.parametrize("text", ["v-8", "8", "tpu-8", "v2", "v2-", "vNOTVALID-8", ""])
def test_an_invalid_type_is_unknown_and_the_chips_are_still_offered(machine: Machine, text: str):
    assert generation_of(text) is None
    machine.tpu(4)
    reading = TpuProbe(machine.host(TPU_ACCELERATOR_TYPE=text, TPU_WORKER_ID="0")).read()
    assert [(each.name, each.memory) for each in reading.samples] == [("TPU", None)] * 4
    assert reading.labels == {"tpu-worker": "0"}
    assert "type is unknown" in reading.note


def test_an_unknown_generation_names_its_chips_but_makes_no_slice(machine: Machine):
    machine.tpu(1)
    reading = TpuProbe(machine.host(TPU_ACCELERATOR_TYPE="v9z-8")).read()
    assert (reading.samples[0].name, reading.labels) == ("TPU-V9Z", {})
    assert "unknown TPU generation" in reading.note


@pytest.mark.parametrize(("worker", "head"), [("0", {"TPU-v7x-16-head": "true"}), ("1", {})])
def test_every_host_names_its_slice_and_only_worker_0_is_its_head(machine: Machine, worker: str, head: dict):
    machine.tpu(4)
    host = machine.host(TPU_ACCELERATOR_TYPE="tpu7x-16", TPU_NAME="pod", TPU_WORKER_ID=worker)
    assert (
        TpuProbe(host).read().labels
        == {"tpu-slice": "pod", "tpu-type": "v7x-16", "tpu-worker": worker} | head
    )


def test_another_vendors_accel_folder_and_vfio_groups_are_no_chips(machine: Machine):
    machine.write("dev/accel/accel0")
    machine.write("dev/vfio/vfio")
    machine.vfio(3, "0000:01:00.0", vendor="0x10de")
    assert not TpuProbe(machine.host(TPU_ACCELERATOR_TYPE="v4-8")).detect()
    machine.vfio(4, "0000:02:00.0")
    machine.write("dev/vfio/10")
    assert [each.index for each in TpuProbe(machine.host()).read().samples] == [0, 1]
    machine.tpu(1)
    assert [each.identity for each in TpuProbe(machine.host()).read().samples] == ["accel0"]


def test_the_functions_of_one_chip_count_once(machine: Machine):
    for group in range(8):
        machine.vfio(group, f"0000:0{group // 2}:00.{group % 2}", device="0x0076")
    assert [(each.name, each.memory) for each in TpuProbe(machine.host()).read().samples] == [
        ("TPU-V7X", 192 * GIB)
    ] * 4


@pytest.mark.parametrize(("device", "gib"), [("0x005e", 32), ("0x0063", 16), ("0x0062", 95), ("0x006f", 32)])
def test_the_pci_id_gives_the_memory(machine: Machine, device: str, gib: int):
    machine.tpu(1)
    for address, each in (("0000:00:01.0", "0x0042"), ("0000:00:04.0", device)):
        machine.write(f"sys/bus/pci/devices/{address}/vendor", "0x1ae0\n")
        machine.write(f"sys/bus/pci/devices/{address}/device", f"{each}\n")
    assert TpuProbe(machine.host()).read().samples[0].memory == gib * GIB


@pytest.mark.parametrize("path", ["", f"{FOLDER}/"])
def test_metadata_gives_what_the_environment_does_not(machine: Machine, metadata: Metadata, path: str):
    machine.tpu(4)
    labels = TpuProbe(machine.host(url=metadata.url + path, TPU_NAME="mine")).read().labels
    assert labels == {"tpu-slice": "mine", "tpu-type": "v4-16", "tpu-worker": "0", "TPU-v4-16-head": "true"}
    assert sorted(metadata.asked) == ["accelerator-type", "agent-worker-number"]


def test_metadata_is_not_asked_without_chips(machine: Machine, metadata: Metadata):
    assert TpuProbe(machine.host(url=metadata.url)).read().labels == {}
    assert metadata.asked == []


@pytest.mark.parametrize(
    "answer", [(404, "v4-8"), (202, "v4-8"), (302, "v4-8"), (200, ""), (200, "<html>"), None]
)
def test_only_a_200_with_a_valid_type_counts(machine: Machine, metadata: Metadata, answer: tuple | None):
    machine.tpu(4)
    metadata.answers["accelerator-type"] = answer
    reading = TpuProbe(machine.host(timeout=60 if answer else 0.4, url=metadata.url)).read()
    assert (len(reading.samples), "tpu-type" in reading.labels) == (4, False)
    assert "elsewhere" not in metadata.asked
