"""Stands in for NVIDIA's binding. Its cards are in `cards.json` beside it, and its Xids in `xids`.

A card's `errors` maps a function's name to the NVML code that it fails with.
"""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

_FOLDER = Path(__file__).parent
_NOT_SUPPORTED, _NOT_FOUND, _TIMEOUT, _NO_FUNCTION = 3, 6, 10, 13
OPEN = set()


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__({9: "Driver Not Loaded", 15: "GPU is lost"}.get(value, f"error {value}"))
        self.value = value


def _state():
    state = json.loads((_FOLDER / "cards.json").read_text())
    if state.get("hang"):
        time.sleep(600)
    if state.get("crash"):
        os._exit(1)
    if state.get("error"):
        raise NVMLError(state["error"])
    return state


def _field(card, name):
    if card.get(name) is None:
        raise NVMLError(_NOT_SUPPORTED)
    return card[name]


def _slice(card, slot):
    if slot >= len(card["slices"]) or not card["slices"][slot]:
        raise NVMLError(_NOT_FOUND)
    return card["slices"][slot]


def _processes(card, kind):
    listed = (each for each in card.get("processes", []) if each.get("kind", "C") == kind)
    return [SimpleNamespace(pid=each["pid"], usedGpuMemory=each["memory"]) for each in listed]


def _busy(card, _since):
    busy = [each for each in card.get("processes", []) if "busy" in each]
    if not busy:
        raise NVMLError(_NOT_FOUND)
    return [SimpleNamespace(pid=each["pid"], smUtil=each["busy"]) for each in busy]


def _recovery(card, _fields):
    code = 0 if "recovery" in card else _NOT_SUPPORTED
    return [SimpleNamespace(nvmlReturn=code, value=SimpleNamespace(uiVal=card.get("recovery", 77)))]


def _wait(events, _milliseconds):
    lines = (_FOLDER / "xids").read_text().splitlines()
    if events.seen >= len(lines):
        raise NVMLError(_TIMEOUT)
    uuid, xid = lines[events.seen].split()
    events.seen += 1
    if uuid not in events.cards:
        raise NVMLError(_TIMEOUT)
    return SimpleNamespace(device={"uuid": uuid}, eventData=int(xid))


def _open(number):
    OPEN.add((card := _state()["cards"][number])["uuid"])
    return card


def _memory(card, version=None):
    total, used, reserve = _field(card, "memory"), card.get("used", 0), card.get("reserve", 0)
    if not version:
        return SimpleNamespace(total=total, used=used + reserve)
    if card.get("old_driver"):
        raise NVMLError(_NO_FUNCTION)
    return SimpleNamespace(total=total, used=used, reserved=reserve)


_FUNCTIONS = {
    "Shutdown": OPEN.clear,
    "Init": _state,
    "DeviceGetCount": lambda: len(_state()["cards"]),
    "DeviceGetHandleByIndex": _open,
    "DeviceGetUUID": lambda card: card["uuid"],
    "DeviceGetName": lambda card: _field(card, "name"),
    "DeviceGetCudaComputeCapability": lambda card: tuple(_field(card, "capability")),
    "DeviceGetMemoryInfo": _memory,
    "DeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=_field(card, "busy")),
    "DeviceGetComputeRunningProcesses": lambda card: _processes(card, "C"),
    "DeviceGetGraphicsRunningProcesses": lambda card: _processes(card, "G"),
    "DeviceGetProcessUtilization": _busy,
    "DeviceGetTotalEccErrors": lambda card, *_: _field(card, "ecc"),
    "DeviceGetFieldValues": _recovery,
    "DeviceGetMigMode": lambda card: [int(_field(card, "slices") is not None)] * 2,
    "DeviceGetMaxMigDeviceCount": lambda card: 7,
    "DeviceGetMigDeviceHandleByIndex": _slice,
    "EventSetCreate": lambda: SimpleNamespace(
        cards=set(), seen=len((_FOLDER / "xids").read_text().splitlines())
    ),
    "DeviceRegisterEvents": lambda card, _types, events: events.cards.add(card["uuid"]),
    "EventSetWait": _wait,
}


def __getattr__(name):
    short = name.removeprefix("nvml")
    if short not in _FUNCTIONS:
        raise AttributeError(name)

    def call(*arguments):
        errors = arguments[0].get("errors", {}) if arguments and isinstance(arguments[0], dict) else {}
        if code := errors.get(short, errors.get("*")):
            raise NVMLError(code)
        return _FUNCTIONS[short](*arguments)

    return call
