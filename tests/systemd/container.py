"""Debian under a real systemd, in a container that shares no network with this machine."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from tests.fleet.harness import wait_until

CHECKOUT = Path(__file__).parents[2]
# For the end of member.toml. This machine's load and logins must not make a member busy.
CALM = "others_cpu = 1\ncpu_pressure = 1\nmemory_pressure = 1\nidle_after = 0"
RELEASE = "c597a08"
_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_POWER_OFF = signal.SIGRTMIN + 4
# Its own /run and cgroup mount let nspawn start on a machine that has no systemd.
_BOOT = """
echo $$ > "$1/cgroup.procs" && shift &&
exec unshare --mount --pid --cgroup --fork --mount-proc --kill-child sh -c '
    mount -t tmpfs tmpfs /run && mount -t cgroup2 none /sys/fs/cgroup &&
    exec systemd-nspawn -qb --register=no --keep-unit --console=passive --link-journal=no "$@"' sh "$@"
"""


def base_root() -> Path:
    """Made once and kept, since it takes minutes."""
    root = Path(os.environ.get("MESHD_TEST_ROOT") or Path.home() / ".cache/meshd-test-root")
    if not root.exists():
        draft = root.with_name(root.name + ".new")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        packages = "--include=systemd,dbus,python3-venv,nats-server"
        subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", draft], check=True)
        draft.rename(root)
    return root


def build_wheels(folder: Path, source: Path = CHECKOUT) -> None:
    """meshd's own wheel, and its locked dependencies for Debian 12's Python."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source], check=True)
    wanted = ["--python-version=3.11", "--only-binary=:all:", "-c", source / "requirements.lock"]
    subprocess.run([*pip, "download", *wanted, "-d", folder, *folder.glob("meshd-*.whl")], check=True)


def build_release(folder: Path) -> None:
    """The wheels of the latest release."""
    (source := folder.with_name("released")).mkdir()
    archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", RELEASE])
    subprocess.run(["tar", "-xC", source], input=archive, check=True)
    build_wheels(folder, source)


def connect(*machines: "Container") -> None:
    """Joins containers by a network of their own, on which each has an address and a name."""
    # The last one holds the switch, so any other can be turned off.
    switch = ["nsenter", "-t", str(machines[-1].init), "--net", "ip", "link"]
    subprocess.run([*switch, "add", "lab0", "type", "bridge"], check=True)
    for number, machine in enumerate(machines[:-1]):
        ends = f"port{number} netns {machines[-1].init} type veth peer name lab0 netns {machine.init}"
        subprocess.run(["ip", "link", "add", *ends.split()], check=True)
        subprocess.run([*switch, "set", f"port{number}", "master", "lab0", "up"], check=True)
    # Set aside for documentation.
    addresses = {f"192.0.2.{number}": machine for number, machine in enumerate(machines, 1)}
    for address, machine in addresses.items():
        for command in (f"address add {address}/24 dev lab0", "link set lab0 up"):
            subprocess.run(["nsenter", "-t", str(machine.init), "--net", "ip", *command.split()], check=True)
        with (machine.root / "etc/hosts").open("a") as hosts:
            hosts.writelines(f"{known} {each.root.name}\n" for known, each in addresses.items())


class Container:
    """A copy of `image`. With `beside`, it shares that container's loopback. `home` is mounted on /home."""

    def __init__(
        self, image: Path, root: Path, beside: "Container | None" = None, home: Path | None = None
    ) -> None:
        subprocess.run(["cp", "-a", "--reflink=auto", image, root], check=True)
        (root / "etc/hostname").write_text(root.name)
        (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
        (root / "etc/machine-id").write_text(os.urandom(16).hex() + "\n")
        self.root = root
        self._network = ["nsenter", "-t", str(beside.init), "--net"] if beside else ["unshare", "--net"]
        mount = next(each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2")
        self._cgroup = Path(mount, f"meshd-test-{os.getpid()}-{root.name}")
        self._options = [] if beside else ["--private-network"]
        self._options += [f"--bind={home}:/home"] if home else []

    def __enter__(self) -> Self:
        self._cgroup.mkdir()
        self._process = subprocess.Popen(
            [*self._network, "sh", "-c", _BOOT, "sh", self._cgroup, "-D", self.root, *self._options],
            stdout=subprocess.DEVNULL,
        )
        try:
            self.init = wait_until(self._find_init, "the container's systemd")
            wait_until(
                lambda: self.sh("systemctl is-system-running || true") in ("running", "degraded"), "boot"
            )
        except BaseException:
            self._process.kill()
            self._remove()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is None:
            os.kill(self.init, _POWER_OFF)
        self._remove()

    def cut_power(self) -> None:
        (self._cgroup / "cgroup.kill").write_text("1")
        self._process.wait()

    def start(self, script: str, **streams: Any) -> subprocess.Popen[str]:
        return subprocess.Popen(
            ["nsenter", "-t", str(self.init), "--all", "sh", "-ec", script],
            env={"PATH": _PATH, "HOME": "/root", "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
        )

    def run(self, script: str) -> subprocess.CompletedProcess[str]:
        printed = (child := self.start(script)).communicate(timeout=180)
        return subprocess.CompletedProcess(script, child.returncode, *printed)

    def sh(self, script: str) -> str:
        done = self.run(script)
        if done.returncode:
            log = self.run("journalctl -u 'meshd*' -n 40 --no-pager").stdout
            raise AssertionError(
                f"{script}\nexited with {done.returncode}:\n{done.stdout}{done.stderr}\n{log}"
            )
        return done.stdout.strip()

    def install_package(self, wheels: Path) -> None:
        """As the README says, with no network. Only root uses the `sudo` that it also makes."""
        shutil.rmtree(self.root / "opt/wheels", ignore_errors=True)
        shutil.copytree(wheels, self.root / "opt/wheels")
        self.sh("""
            python3 -m venv /opt/meshd
            /opt/meshd/bin/pip install --quiet --force-reinstall --no-index --find-links /opt/wheels meshd
            ln -sf /opt/meshd/bin/meshd /usr/local/bin/
            ln -sf /usr/bin/env /usr/local/bin/sudo
        """)

    def show(self, name: str, unit: str = "meshd") -> str:
        return self.sh(f"systemctl show --value -p {name} {unit}")

    def _find_init(self) -> int | None:
        if self._process.poll() is not None:
            raise RuntimeError("the container did not start")
        with suppress(psutil.Error):
            family = psutil.Process(self._process.pid).children(recursive=True)
            return next((each.pid for each in family if each.name() == "systemd"), None)
        return None

    def _remove(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(60)
        (self._cgroup / "cgroup.kill").write_text("1")
        self._process.wait()
        wait_until(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text(), "an empty cgroup")
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(folder)
        shutil.rmtree(self.root)
