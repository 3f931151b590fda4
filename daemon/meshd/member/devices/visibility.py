"""The environment that shows an item the devices it claimed, and no others."""

from collections.abc import Sequence

from meshd_protocol.fleet import Device

Variables = dict[str, str | None]

# Set on every machine: a device whose probe has failed is still there to be found.
_HIDDEN: Variables = {
    "CUDA_VISIBLE_DEVICES": "",
    "ROCR_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "ASCEND_RT_VISIBLE_DEVICES": "",
    "MUSA_VISIBLE_DEVICES": "",
    "TPU_VISIBLE_CHIPS": "",
    "TPU_VISIBLE_DEVICES": "",
}
_TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1"}
_VFIO_BUSY_SECONDS = 2.0


def variables(
    claimed: Sequence[Device], present: Sequence[Device], *, cuda_indexes: bool = False, nvidia: bool = False
) -> Variables:
    """The visibility variables of an item that has claimed these devices. None unsets a variable.

    `nvidia` says that the machine has NVIDIA's driver, whether or not its cards are offered.
    """
    shown = dict(_HIDDEN)
    chips = sum(device.backend == "tpu" for device in present)
    if chips and not claimed:
        # An empty list of chips is not known to stop libtpu, which locks whatever it opens.
        shown["JAX_PLATFORMS"] = "cpu"
    for backend in {device.backend for device in claimed}:
        devices = [device for device in claimed if device.backend == backend]
        match backend:
            case "cuda":
                shown |= _cuda(devices, cuda_indexes)
            case "rocm":
                shown |= _rocm(devices, nvidia or any(each.backend == "cuda" for each in present))
            case "npu":
                shown["ASCEND_RT_VISIBLE_DEVICES"] = _listed(sorted(map(_ordinal, devices)))
            case "musa":
                shown["MUSA_VISIBLE_DEVICES"] = _listed([_ordinal(device) for device in devices])
            case "tpu":
                shown |= _tpu(devices, chips)
    return shown


def release_seconds(claimed: Sequence[Device]) -> float:
    """How long the devices stay busy after the process that had them is killed."""
    return _VFIO_BUSY_SECONDS if any(device.backend == "tpu" for device in claimed) else 0


def _cuda(devices: Sequence[Device], indexes: bool) -> Variables:
    # CUDA numbers cards fastest first and NVML by address, so a bare index could name another card.
    # A MIG slice has no index at all, and CUDA cannot read Jetson's UUID, which lacks the prefix.
    uuids = [device.uuid or "" for device in devices]
    readable = all(uuid.startswith(("GPU-", "MIG-")) for uuid in uuids)
    by_uuid = readable and (not indexes or any(uuid.startswith("MIG-") for uuid in uuids))
    names = ",".join(uuids) if by_uuid else _listed([_ordinal(device) for device in devices])
    return {"CUDA_VISIBLE_DEVICES": names, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "HIP_VISIBLE_DEVICES": None}


def _rocm(devices: Sequence[Device], nvidia: bool) -> Variables:
    # ROCR filters first, and HIP numbers what is left. Some HIP programs read CUDA's variable too.
    return {
        "ROCR_VISIBLE_DEVICES": _listed([_ordinal(device) for device in devices]),
        "HIP_VISIBLE_DEVICES": _listed(range(len(devices))),
        "CUDA_VISIBLE_DEVICES": "" if nvidia else None,
    }


def _tpu(devices: Sequence[Device], chips: int) -> Variables:
    subset = len(devices) < chips
    bounds = _TPU_BOUNDS.get(len(devices)) if subset else None
    shown = _listed(sorted(map(_ordinal, devices))) if subset else None
    return {
        "TPU_VISIBLE_CHIPS": shown,
        "TPU_VISIBLE_DEVICES": shown,
        "TPU_CHIPS_PER_HOST_BOUNDS": bounds,
        "TPU_HOST_BOUNDS": bounds and "1,1,1",
    }


def _ordinal(device: Device) -> int:
    return device.index if device.ordinal is None else device.ordinal


def _listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))
