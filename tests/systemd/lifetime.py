"""A fleet's life on three machines, as docs/fleet.md tells it: `make test-systemd`.

It begins as a new fleet, or as one of the last release. No step may lose a job or run one twice.
"""

import json
import shutil
import subprocess
import time
from contextlib import ExitStack

import pytest

from tests.fleet.harness import PATIENCE, wait_until
from tests.systemd.container import CALM, Container, base_root, build_release, build_wheels, connect

NAMES = ("bus1", "ws2", "ws3")
OWN_FILES = "/etc/meshd /etc/systemd/system/meshd* /etc/sysusers.d/meshd.conf /etc/group"


class Story:
    def __init__(self, machines, folder):
        self.machines, self.folder, self.jobs = machines, folder, []

    def start_item(self, machine):
        """An item on that machine that cannot checkpoint, and runs until `finish`."""
        gate = f"/srv/go{len(self.jobs)}"
        script = f"echo started; until [ -e {gate} ]; do sleep 0.1; done; echo ended"
        job = machine.sh(f"meshd submit --members {machine.root.name} --cwd / -- sh -c '{script}'")
        self.jobs.append(job)
        wait_until(lambda: "started" in machine.sh(f"meshd logs {job}"), "the item to start")
        return job

    def finish(self, machine, job):
        machine.sh(f"touch /srv/go{self.jobs.index(job)}")

    def check(self, machine):
        for job in self.jobs:
            assert machine.sh(f"meshd results --follow {job}").split() == ["started", "ended"]
            assert machine.sh(f"meshd logs {job} 2>&1").count("started") == 1

    def wait_out(self, machine, job, command):
        """Runs a command that has to wait for the job's item, and returns what it said."""
        daemon, said = machine.show("MainPID"), self.folder / "said"
        with said.open("w") as log:
            child = machine.start(command, stdout=log, stderr=log)
        wait_until(lambda: "waiting for" in said.read_text() or child.poll() is not None, "it to wait")
        assert (child.poll(), machine.show("MainPID")) == (None, daemon), said.read_text()
        self.finish(machine, job)
        assert child.wait(PATIENCE) == 0, said.read_text()
        assert machine.show("MainPID") != daemon
        return said.read_text()

    def up(self, machine):
        listed = machine.run("meshd members --json").stdout
        return [each["name"] for each in json.loads(listed or "[]") if each["up"]]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    build_wheels(folder / "new")
    build_release(folder / "old")
    return folder


@pytest.fixture
def story(tmp_path):
    with ExitStack() as stack:
        machines = [stack.enter_context(Container(base_root(), tmp_path / name)) for name in NAMES]
        connect(*machines)
        yield Story(machines, tmp_path)


def install_everywhere(machines, wheels):
    machines[0].install_package(wheels)
    for machine in machines[1:]:
        shutil.rmtree(machine.root / "opt/meshd", ignore_errors=True)
        subprocess.run(["cp", "-a", machines[0].root / "opt/meshd", machine.root / "opt"], check=True)
        machine.sh("ln -sf /opt/meshd/bin/meshd /usr/local/bin/")


def calm(machine):
    machine.sh(f"echo '{CALM}' >> /etc/meshd/member.toml; meshd install")


def test_a_new_fleet(story, wheels):
    first, second, third = machines = story.machines
    install_everywhere(machines, wheels / "new")
    for machine in machines:
        machine.sh("systemctl enable --now nats-server")
    first.sh("meshd init --allow-adhoc")
    assert "tls://bus1:4222" in first.sh("cat /etc/meshd/member.toml")
    tokens = first.sh("meshd invite --count 2").split()
    second.sh(f"meshd join {tokens[0]}")
    assert "ws2 has used this token" in third.run(f"meshd join {tokens[0]}").stderr
    assert not (third.root / "etc/meshd").exists()
    third.sh(f"meshd join {tokens[1]}")
    assert story.up(first) == list(NAMES)
    for machine in machines:
        calm(machine)

    for machine in (first, second):
        job = story.start_item(machine)
        state = f"stat -c '%n %z' $(find {OWN_FILES}); systemctl show -p MainPID meshd meshd-bus"
        before = machine.sh(state)
        assert "nothing has changed" in machine.sh("meshd install 2>&1")
        assert machine.sh(state) == before
        machine.sh("echo '# upgraded' >> /opt/meshd/lib/python3.11/site-packages/meshd/__init__.py")
        assert "older than the meshd package" in machine.sh("meshd doctor || true")
        assert f"1 item of job {job} of root" in story.wait_out(machine, job, "meshd install")
        assert "older" not in machine.sh("meshd doctor || true")
    second_day(story)


def test_a_fleet_of_the_last_release(story, wheels):
    first, second, third = machines = story.machines
    install_everywhere(machines, wheels / "old")
    first.sh(f"""
        systemctl disable --now nats-server
        meshd init /root/lab --bus bus1 --allow-adhoc
        echo '{CALM}' >> /root/lab/member.toml
    """)
    for machine in machines:
        subprocess.run(
            ["cp", "-anT", first.root / "root/lab", machine.root / "root/lab"], check=machine != first
        )
        machine.sh("meshd install /root/lab/member.toml")
    for machine in machines:
        story.finish(machine, story.start_item(machine))
    job = story.start_item(first)
    waiting = first.sh("meshd submit --members absent --cwd / -- true")

    for machine in (second, third):
        machine.sh(f"meshd drain {machine.root.name}; systemctl stop meshd")
    install_everywhere(machines, wheels / "new")
    assert "waiting for the items in 1" in story.wait_out(first, job, "meshd install")
    for machine in (second, third):
        machine.sh(f"meshd install; meshd uncordon {machine.root.name}")
    assert json.loads(third.sh(f"meshd status {waiting} --json"))["state"] == "waiting"

    assert "also cut off bus1, ws2" in first.run("meshd member revoke ws3").stderr
    for machine in machines:
        job = story.start_item(machine)
        story.wait_out(machine, job, f"meshd join {first.sh('meshd invite')}")
    first.sh("meshd member revoke --shared-login")
    assert CALM in second.sh("cat /etc/meshd/member.toml")
    second_day(story)


def second_day(story):
    first, second, third = machines = story.machines
    story.check(first)
    third.sh("meshd user add ann")
    third.sh("head -c 20M /dev/urandom > /root/data")
    files = third.sh("cd /root; meshd submit --send data -- cp data copy")
    job = story.start_item(second)

    began = time.monotonic()
    growing = [machine.start("meshd bus grow ws2 ws3") for machine in machines]
    said = [each.communicate(timeout=180)[1] for each in growing]
    assert [each.returncode for each in growing] == [0] * 3, said
    print(f"grew in {time.monotonic() - began:.0f} s", *said, sep="\n")
    for machine in machines:
        machine.sh("meshd bus grow ws2 ws3")
        assert "nothing has changed" in machine.sh("meshd install 2>&1")

    first.cut_power()
    wait_until(lambda: story.up(third) == ["ws2", "ws3"], "the fleet to go on")
    assert "cannot reach the bus at tls://bus1:4222" in second.run("meshd doctor").stdout
    wait_until(lambda: "[ERR]" in second.sh("journalctl -u meshd-bus -p err"), "the bus's errors")
    assert "[INF]" not in second.sh("journalctl -u meshd-bus -p warning")

    began = time.monotonic()
    second.sh("meshd member revoke ws3")
    wait_until(lambda: story.up(second) == ["ws2"], "ws3 to be cut off")
    print(f"revoked and lost in {time.monotonic() - began:.0f} s")
    second.sh("meshd member forget ws3; meshd member forget bus1")
    story.finish(second, job)
    story.check(second)

    second.sh("meshd backup /root/backup")
    assert "restore into a new fleet" in second.run("meshd restore /root/backup").stderr
    for machine in (second, third):
        machine.sh("meshd uninstall --purge")
        assert machine.sh("find /etc /var/lib /run -name '*meshd*' | grep -v /proc || true") == ""
    third.sh("meshd init --allow-adhoc")
    second.sh(f"meshd join {third.sh('meshd invite')}; meshd restore /root/backup")
    story.check(third)
    third.sh(f"cd /root; meshd fetch {files} got; cmp data got/0/copy")
    assert "ann" in third.sh("meshd user list")
    wait_until(lambda: story.up(third) == ["ws2", "ws3"], "both members")

    calm(third)
    story.wait_out(third, story.start_item(third), "meshd uninstall")
    assert (
        third.sh("ls /etc/systemd/system | grep meshd || true; ls /var/lib/meshd-bus").split()[0]
        == "jetstream"
    )
    third.sh("meshd install")
    story.check(third)
