"""The doctor's checks of accelerators. A machine that has none gets no line."""

import asyncio
import grp
import os
import pwd
import stat
from collections.abc import Iterator
from pathlib import Path

from meshd.config.daemon import Config
from meshd.member.devices.watch import survey_once
from meshd.setup.findings import Finding, cannot_write
from meshd_protocol.fleet import Device

_PROBE_FIXES = {
    "cuda": "check that `nvidia-smi` works; after an upgrade of the driver, reboot",
    "rocm": "check that `rocminfo` works",
    "npu": "check that `npu-smi info` and `npu-smi info -m` work, and the adapters' mapping",
    "musa": "check that `mthreads-gmi` works",
    "mps": "check that `system_profiler SPDisplaysDataType -json` works",
    "tpu": "give the daemon TPU_ACCELERATOR_TYPE, TPU_NAME and TPU_WORKER_ID, or [devices] tpu_metadata_url",
}
_HEALTH_FIXES = {
    "adapters": "see `ip link`, and check the names in the mapping",
    "RoCE": "check its cable, unless its work never spans machines",
}
# Under dev/, what a program must open to use a device.
_DEVICE_FILES = {
    "cuda": ("nvidiactl", "nvidia[0-9]*", "nvidia-uvm"),
    "rocm": ("kfd", "dri/renderD*"),
    "npu": ("davinci*", "devmm_svm", "hisi_hdc"),
    "musa": ("mtgpu*",),
    "tpu": ("accel[0-9]*", "vfio/[0-9]*"),
}


def check_devices(config: Config) -> Iterator[Finding]:
    survey = asyncio.run(survey_once(config.devices, config.host_root))
    backends = list(dict.fromkeys(device.backend for device in survey.devices))
    for backend, why in survey.errors.items():
        if backend in backends:
            yield Finding(f"{backend} probe", "warning", why, _PROBE_FIXES[backend])
        else:
            fix = f"{_PROBE_FIXES[backend]}; or leave {backend} out of [devices] backends"
            yield Finding(f"{backend} probe", "failed", why, fix)
    yield from map(_health, survey.devices)
    for backend in backends:
        yield from _access(backend, config.host_root / "dev", config.run.user)
    keys = {device.key for device in survey.devices}
    named = [f"npu:{index}" for index in config.devices.adapters]
    named += [name for name in config.devices.reserve if ":" in name]
    if unknown := [key for key in named if key not in keys]:
        detail = f"[devices] names {', '.join(unknown)}, which this machine does not have"
        yield Finding("devices", "warning", detail, "use the indexes that `meshd devices` shows")


def _health(device: Device) -> Finding:
    check = f"device {device.key}"
    if not device.problem:
        return Finding(check, "ok", device.name)
    fixes = (fix for cause, fix in _HEALTH_FIXES.items() if cause in device.problem)
    fix = next(fixes, "see `dmesg`" + "; reset the device, or reboot" * (not device.healthy))
    return Finding(check, "warning" if device.healthy else "failed", device.problem, fix)


def _access(backend: str, dev: Path, user: str | None) -> Iterator[Finding]:
    if backend == "cuda" and user and (dev / "nvidiactl").exists() and not (dev / "nvidia-uvm").exists():
        detail = "nvidia_uvm is not loaded, and items cannot load it"
        yield Finding("cuda access", "warning", detail, "sudo nvidia-modprobe -u -c 0")
    paths = (path for pattern in _DEVICE_FILES.get(backend, ()) for path in sorted(dev.glob(pattern)))
    closed = (path for path in paths if (cannot_write(user, path) if user else not os.access(path, os.W_OK)))
    if path := next((path for path in closed if path.exists()), None):
        who, file = user or pwd.getpwuid(os.geteuid()).pw_name, path.stat()
        fix = "add a udev rule that gives it to the group render, with mode 0660"
        if file.st_gid and file.st_mode & stat.S_IWGRP:
            group = next((each.gr_name for each in grp.getgrall() if each.gr_gid == file.st_gid), file.st_gid)
            fix = f"sudo usermod -aG {group} {who}; do the same for the daemon's account, and restart it"
        yield Finding(f"{backend} access", "failed", f"{who} cannot open {path}", fix)
