"""Google's TPU chips, from their device files, and the slice that this host belongs to."""

import re
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from meshd.member.devices.probes.base import Probe, ProbeHost, whole_number
from meshd.member.devices.probes.reading import ProbeReading, Sample
from meshd_protocol import tpu

_GOOGLE = "0x1ae0"
_GENERATIONS = {"0x005e": "v4", "0x0063": "v5litepod", "0x0062": "v5p", "0x006f": "v6e", "0x0076": "v7x"}
_HBM_GIB = {"v4": 32, "v5litepod": 16, "v5p": 95, "v6e": 32, "v7x": 192}
# Each variable, and the instance attribute that stands in for it.
_ATTRIBUTES = {
    "TPU_ACCELERATOR_TYPE": "accelerator-type",
    "TPU_NAME": "instance-id",
    "TPU_WORKER_ID": "agent-worker-number",
}
_ATTRIBUTES_PATH = "/computeMetadata/v1/instance/attributes"
_RETRY_SECONDS = 30
_MAX_VALUE_BYTES = 200


class _Chip(NamedTuple):
    identity: str
    number: int
    pci_device: str


class TpuProbe(Probe):
    source = "the TPU driver"

    def __init__(self, host: ProbeHost) -> None:
        super().__init__(host)
        self._attributes = {name: value for name in _ATTRIBUTES if (value := host.env.get(name, "").strip())}
        self._next_query = 0.0

    def detect(self) -> bool:
        return bool(self._chips())

    def read(self) -> ProbeReading:
        if not (chips := self._chips()):
            return ProbeReading()
        self._query_metadata()
        kind, name, worker = (self._attributes.get(variable, "") for variable in _ATTRIBUTES)
        labels = {tpu.SLICE_LABEL: name[:_MAX_VALUE_BYTES]} if name else {}
        if (number := whole_number(worker)) is not None:
            labels[tpu.WORKER_LABEL] = str(number)
        note = None
        try:
            slice_type = tpu.SliceType.parse(kind)
        except ValueError as error:
            unset = "neither TPU_ACCELERATOR_TYPE nor [devices] tpu_metadata_url gives it"
            note = f"the slice's type is unknown: {error if kind else unset}"
        else:
            labels[tpu.TYPE_LABEL] = str(slice_type)
            if number == 0:
                labels[slice_type.head_label] = "true"
        return ProbeReading([_sample(chip, tpu.generation_of(kind)) for chip in chips], labels, note)

    def _chips(self) -> list[_Chip]:
        return self._accel_chips() or self._vfio_chips()

    def _accel_chips(self) -> list[_Chip]:
        host = self._host
        entries = (name for name in host.listdir("dev") if name.startswith("accel"))
        # NVIDIA's driver makes a folder of this name.
        names = [name for name in entries if not (host.root / "dev" / name).is_dir()]
        names.sort(key=lambda name: (len(name), name))
        chips = []
        for position, name in enumerate(names):
            number = whole_number(name.removeprefix("accel"))
            pci_device = host.read_value(f"sys/class/accel/{name}/device/device") or self._pci_device()
            chips.append(_Chip(name, position if number is None else number, pci_device))
        return chips

    def _vfio_chips(self) -> list[_Chip]:
        host = self._host
        found: dict[str, str] = {}
        for group in host.list_numbers("dev/vfio"):
            folder = f"sys/kernel/iommu_groups/{group}/devices"
            addresses = host.listdir(folder)
            vendors = {each: host.read_value(f"{folder}/{each}/vendor").lower() for each in addresses}
            ours = [address for address, vendor in vendors.items() if vendor == _GOOGLE]
            if ours:
                # A v7x chip has several functions, which differ after the dot.
                found.setdefault(ours[0].partition(".")[0], host.read_value(f"{folder}/{ours[0]}/device"))
            elif not any(vendors.values()):
                found[f"vfio{group}"] = ""
        numbered = enumerate(found.items())
        return [_Chip(identity, at, device or self._pci_device()) for at, (identity, device) in numbered]

    def _pci_device(self) -> str:
        """The id of any TPU on the bus, for a chip whose own entry is not to be found."""
        host, folder = self._host, "sys/bus/pci/devices"
        paths = (f"{folder}/{name}" for name in host.listdir(folder))
        googles = (path for path in paths if host.read_value(f"{path}/vendor") == _GOOGLE)
        ids = (host.read_value(f"{path}/device") for path in googles)
        return next((each for each in ids if each in _GENERATIONS), "")

    def _query_metadata(self) -> None:
        url = self._host.tpu_metadata_url
        if not url or time.monotonic() < self._next_query:
            return
        self._next_query = time.monotonic() + _RETRY_SECONDS
        # A bare server gets GCE's path. Any other URL is the folder of the attributes itself.
        folder = url.rstrip("/") + (_ATTRIBUTES_PATH if re.fullmatch(r"\w+://[^/]+/?", url) else "")
        # In threads, because a socket's time-out bounds neither a name's look-up nor a slow answer.
        threads = [
            threading.Thread(target=self._fetch, args=(variable, f"{folder}/{attribute}"), daemon=True)
            for variable, attribute in _ATTRIBUTES.items()
            if variable not in self._attributes
        ]
        deadline = time.monotonic() + self._host.timeout / 4
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _fetch(self, variable: str, url: str) -> None:
        import http.client
        import urllib.request

        # With these handlers alone it uses no proxy and follows no redirect, so it reaches no other host.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler())
        request = urllib.request.Request(url, headers={"Metadata-Flavor": "Google"})
        with (
            suppress(OSError, ValueError, http.client.HTTPException),
            opener.open(request, timeout=self._host.timeout) as response,
        ):
            body = response.read(_MAX_VALUE_BYTES + 1)
            whole = len(body) <= _MAX_VALUE_BYTES and not response.length
            if response.status == 200 and whole and (value := body.decode().strip()):
                self._attributes[variable] = value


def _sample(chip: _Chip, generation: str | None) -> Sample:
    by_id = _GENERATIONS.get(chip.pci_device.lower())
    named, gib = generation or by_id, _HBM_GIB.get(by_id or generation or "")
    name = f"TPU-{named.upper()}" if named else "TPU"
    return Sample(chip.identity, chip.number, chip.number, name=name, memory=gib and gib << 30)
