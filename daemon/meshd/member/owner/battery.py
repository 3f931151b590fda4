"""Whether the machine runs on its battery. Firmware can take long to say, so ask off the event loop."""

import sys
from pathlib import Path

import psutil


def on_battery(host_root: Path) -> bool | None:
    if sys.platform != "linux" and host_root == Path("/"):
        battery = psutil.sensors_battery()
        return bool(battery) and battery.power_plugged is False
    try:
        # The battery of a mouse or a headset has the scope `Device`.
        supplies = [
            supply
            for supply in (host_root / "sys/class/power_supply").iterdir()
            if _attribute(supply, "scope") != "Device"
        ]
        batteries = [supply for supply in supplies if _attribute(supply, "type") in ("Battery", "UPS")]
        if any(_attribute(supply, "online") == "1" for supply in supplies if supply not in batteries):
            return False
        return any(_attribute(battery, "status") == "Discharging" for battery in batteries)
    except OSError:
        return None


def _attribute(supply: Path, name: str) -> str | None:
    try:
        return (supply / name).read_text(errors="replace").strip()
    except FileNotFoundError:
        return None
