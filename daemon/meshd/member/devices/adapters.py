"""The network adapters through which an NPU reaches its peers.

They are read apart from the probe, so that a slow npu-smi does not delay the news of a dead link.
"""

import json
from collections.abc import Mapping, Sequence

from meshd.config.member import adapter_name
from meshd.member.devices.host import Host
from meshd.member.devices.ledger import Trouble
from meshd.member.devices.reading import Sample

_VENDOR_FILE = "user/mindx-dl/npu/npu-nic-mapping.json"


def check(
    host: Host, configured: Mapping[int, Sequence[str]], npus: Mapping[int, Sample]
) -> tuple[dict[int, Trouble], str | None]:
    """The NPUs that have adapters down, by index, and what is wrong with the vendor's mapping."""
    try:
        mapping = configured or _vendor_mapping(host, npus)
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}, f"/{_VENDOR_FILE} is not a mapping of NPUs to adapters, so none is watched"
    names = {name for index in npus for name in mapping.get(index, ())}
    up = {name for name in names if host.word(f"sys/class/net/{name}/operstate") == "up"}
    troubles = {}
    for index in npus:
        own = mapping.get(index, ())
        if down := [name for name in own if name not in up]:
            fatal = len(down) == len(own)
            why = f"{'all' if fatal else 'some'} of its network adapters are down: {', '.join(down)[:200]}"
            troubles[index] = Trouble(why, fatal)
    return troubles, None


def _vendor_mapping(host: Host, npus: Mapping[int, Sample]) -> dict[int, list[str]]:
    if (text := host.text(_VENDOR_FILE)) is None:
        return {}
    by_physical = {}
    for entry in json.loads(text)["npuNics"]:
        if not isinstance(entry["nicNames"], list):
            raise TypeError
        by_physical[int(entry["npuId"])] = [adapter_name(name) for name in entry["nicNames"]]
    return {index: by_physical[npu.physical] for index, npu in npus.items() if npu.physical in by_physical}
