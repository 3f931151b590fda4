"""The installed service, from a wheel, under a real systemd: `make test-systemd`.

The file's name keeps it out of `make test`, since it needs root.
"""

import json
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.fleet.harness import wait_until
from tests.systemd.container import CALM, Container, base_root, build_wheels


@pytest.fixture(scope="module")
def first(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Container]:
    """The bus host, set up as docs/fleet.md says."""
    if os.geteuid() or not (shutil.which("systemd-nspawn") and shutil.which("debootstrap")):
        pytest.exit("run this as root, after `apt install debootstrap systemd-container`", 2)
    with Container(base_root(), tmp_path_factory.mktemp("roots") / "first") as machine:
        build_wheels(wheels := tmp_path_factory.mktemp("wheels"))
        machine.install_package(wheels)
        machine.sh(f"""
            mkdir -m 777 '/srv/open 100%' /srv/closed
            meshd init /root/fleet --bus localhost --allow-adhoc
            sed -i 's|^writable = .*|writable = ["/srv/open 100%"]|' /root/fleet/member.toml
            echo '{CALM}' >> /root/fleet/member.toml
            systemctl start nats-server
        """)
        wait_until(lambda: "ready" in machine.sh("journalctl -u nats-server"), "the package's own server")
        machine.sh("echo '# in use' >> /etc/nats-server.conf")
        refused = machine.run("meshd install /root/fleet/member.toml")
        assert (refused.returncode, "disable --now nats-server" in refused.stderr) == (2, True)
        assert not (machine.root / "etc/meshd").exists()
        machine.sh("systemctl disable --now nats-server; meshd install /root/fleet/member.toml")
        yield machine


def item(machine: Container, script: str) -> str:
    """What a shell script prints when it runs as an item."""
    return machine.sh(
        f"meshd run --members first --cwd / --attempts 1 -- sh -c {shlex.quote(f'exec 2>&1; {script}; :')}"
    )


def entries(machine: Container, match: str = "") -> list[dict]:
    return [json.loads(line) for line in machine.sh(f"journalctl -u meshd -o json {match}").splitlines()]


def processes_of(machine: Container, user: str) -> list[str]:
    return machine.sh(f"find /proc -maxdepth 1 -name '[0-9]*' -user {user} 2>/dev/null || true").split()


def start_sleepers(machine: Container, count: int = 1) -> str:
    """A job whose items each leave a detached process too."""
    job = machine.sh(f"meshd submit --count {count} -- sh -c 'setsid sleep 7777 & sleep 7777'")
    wait_until(lambda: len(sleepers(machine)) == 2 * count, "the items to start")
    return job


def sleepers(machine: Container) -> list[str]:
    found = machine.sh("grep -laP '^sleep\\x007777' /proc/[0-9]*/cmdline 2>/dev/null || true")
    return [str(Path(path).parent) for path in found.split()]


def end(machine: Container, job: str) -> None:
    machine.sh(f"meshd cancel {job}; meshd wait {job} || true")
    wait_until(lambda: not sleepers(machine), "the items to end")


def test_init_and_install_bring_up_a_fleet_that_runs_a_job(first: Container):
    assert first.sh("meshd run --count 3 -- echo {}").split() == ["0", "1", "2"]
    assert first.sh("systemctl is-enabled meshd meshd-bus").split() == ["enabled"] * 2
    assert first.show("Slice") == "meshd.slice"
    assert first.show("StatusText")
    print(first.sh("meshd doctor; systemctl status meshd"))


@pytest.mark.parametrize("unit", ["meshd.service", "meshd-bus.service"])
def test_the_units_verify_and_score_4_or_lower(first: Container, unit: str):
    first.sh(f"systemd-analyze verify --recursive-errors=no {unit} meshd.slice")
    print(first.sh(f"systemd-analyze security --threshold=40 {unit}").splitlines()[-1])


def test_an_unprivileged_submitter_gets_whole_answers_from_items_under_another_account(first: Container):
    (first.root / "srv/daily.sh").write_text(r"""
        cd; umask 077
        echo 'open("result", "w").write("fitted")' > fit.py
        printf 'def call(n):\n    open("n", "w").write(str(n))\n' > work.py
        meshd run --send fit.py --output fits -- python3 fit.py
        meshd run --send work.py --function work:call --count 3 --output calls > /dev/null
        cat fits/0/result calls/*/n; echo
        printf 'b\na\n' | meshd run --cwd / --stdin -- sort
        meshd run --cwd / -- sh -c 'umask; (sleep 1; echo late) &'
        meshd run --cwd / -- head -c 100M /dev/zero | wc -c
    """)
    first.sh("useradd --create-home --groups meshd-submit tester; chmod 700 /home/tester")
    printed = first.sh("runuser -u tester -- env HOME=/home/tester sh -e /srv/daily.sh")
    assert printed.split() == ["fitted012", "a", "b", "0077", "late", str(100 << 20)]


def test_from_a_private_home_a_command_fails_at_once_even_on_a_full_member_and_a_function_runs(
    first: Container,
):
    first.sh("useradd --create-home --groups meshd-submit closed; chmod 700 /home/closed")
    assert first.sh("runuser -l closed -c 'meshd run --function math:factorial'") == "1"
    job = start_sleepers(first, int(first.sh("nproc")))
    refused = first.sh("runuser -l closed -c 'meshd submit -- true'")
    first.sh(f"meshd wait {refused} || true")
    status = json.loads(first.sh(f"meshd status {refused} --json"))
    end(first, job)
    assert (status["state"], "--scratch" in status["reason"], status["seconds"] < 2) == ("failed", True, True)


def test_journalctl_tells_one_jobs_story(first: Container):
    failing = "printf '\\033[2J' >&2; exit 1"
    job = first.sh(f"meshd submit --attempts 1 -- sh -c {shlex.quote(failing)}")
    first.sh(f"meshd wait {job} || true")
    wait_until(lambda: entries(first, f"MESHD_JOB={job} 'MESHD_EVENT=job ended'"), "the job's last entry")
    story = {each["MESHD_EVENT"]: each["PRIORITY"] for each in entries(first, f"MESHD_JOB={job}")}
    assert story.items() >= {"job admitted": "6", "items failed": "4", "job ended": "6"}.items()
    assert all(each["MESSAGE"].isprintable() for each in entries(first, f"MESHD_JOB={job}"))
    print(first.sh(f"journalctl -u meshd MESHD_JOB={job}"))


def test_items_cannot_read_credentials_or_signal_the_daemon(first: Container):
    daemon = first.show("MainPID")
    assert item(first, "id -un") == "meshd-60706"
    for path in (
        "/etc/meshd/member.toml",
        "/etc/meshd/bus/bus.conf",
        "/etc/meshd/bus/bus.key",
        "/var/lib/meshd/member.json",
        f"/proc/{daemon}/environ",
    ):
        assert "Permission denied" in item(first, f"cat {path}")
    assert "not permitted" in item(first, f"kill -0 {daemon}")
    held = item(first, "grep -E '^(CapPrm|CapEff|CapAmb|NoNewPrivs)' /proc/self/status | cut -f2")
    assert held.split() == ["0" * 16] * 3 + ["1"]


def test_no_password_is_in_the_journal_a_process_list_or_an_items_environment(first: Container):
    passwords = first.sh("grep -h ^password /root/fleet/*.toml | cut -d'\"' -f2").split()
    seen = item(first, "env") + first.sh(
        "journalctl -o json --all; systemctl show meshd meshd-bus; cat /proc/[0-9]*/cmdline || true"
    )
    assert [password in seen for password in passwords] == [False, False]


def test_items_write_only_where_they_may(first: Container):
    assert item(first, "touch '/srv/open 100%/made' /tmp/made $HOME/made") == ""
    assert (first.root / "srv/open 100%/made").exists()
    assert "Read-only file system" in item(first, "touch /srv/closed/made")


def test_items_can_open_a_device_of_the_render_group(first: Container):
    """/dev/null under a GPU's name and group stands in for one."""
    first.sh("mkdir -p /dev/dri; mknod -m 660 /dev/dri/renderD128 c 1 3; chgrp render /dev/dri/renderD128")
    assert item(first, "echo > /dev/dri/renderD128 && echo opened") == "opened"
    assert (first.show("DevicePolicy"), first.show("DeviceAllow")) == ("auto", "")


def test_each_slot_has_a_cgroup_of_its_own(first: Container):
    job = start_sleepers(first, 2)
    cgroups = {first.sh(f"grep ^0:: {process}/cgroup") for process in sleepers(first)}
    end(first, job)
    assert len(cgroups) == 2
    assert all(each.startswith("0::/meshd.slice/meshd.service/items-") for each in cgroups)


def test_any_local_user_pauses_and_resumes(first: Container):
    job = start_sleepers(first)
    first.sh("runuser -u nobody -- env HOME=/nonexistent meshd pause")
    wait_until(lambda: not sleepers(first), "the item to be evicted")
    first.sh("runuser -u nobody -- env HOME=/nonexistent meshd resume")
    wait_until(lambda: sleepers(first), "the item to start again")
    end(first, job)


def test_installing_again_keeps_the_settings_and_the_running_bus(first: Container):
    bus, daemon = first.show("MainPID", "meshd-bus"), first.show("MainPID")
    first.sh("meshd install /root/fleet/member.toml; meshd install /etc/meshd/member.toml")
    other = first.run("meshd init /root/other --bus localhost; meshd install /root/other/member.toml")
    assert (other.returncode, "never overwrites" in other.stderr) == (2, True)
    first.sh("cmp /root/fleet/member.toml /etc/meshd/member.toml")
    assert (first.show("MainPID", "meshd-bus"), first.show("MainPID")) == (bus, daemon)


def test_a_later_machine_needs_only_member_toml(first: Container):
    with Container(base_root(), first.root.with_name("second"), beside=first) as second:
        shutil.copytree(first.root / "opt/meshd", second.root / "opt/meshd", symlinks=True)
        shutil.copy(first.root / "root/fleet/member.toml", second.root / "root")
        second.sh("/opt/meshd/bin/meshd install /root/member.toml")
        assert first.sh("meshd run --members second -- id -un") == "meshd-60706"
        assert second.sh("ls /etc/meshd") == "member.toml"


def test_the_watchdog_restarts_a_hung_daemon_and_the_job_goes_on(first: Container):
    job, hung = start_sleepers(first), first.show("MainPID")
    old = set(sleepers(first))
    first.sh(f"kill -STOP {hung}")
    wait_until(lambda: first.show("MainPID") not in (hung, "0"), "a restart", timeout=120)
    assert "Watchdog timeout" in first.sh("journalctl -u meshd")
    assert not old & set(wait_until(lambda: sleepers(first), "the item to start again"))
    end(first, job)


def test_stopping_is_clean_and_leaves_no_process(first: Container):
    job = start_sleepers(first)
    assert processes_of(first, "meshd-60706")
    first.sh("systemctl stop meshd meshd-bus")
    assert [first.show("Result", unit) for unit in ("meshd", "meshd-bus")] == ["success"] * 2
    assert [processes_of(first, user) for user in ("meshd", "meshd-60706", "meshd-bus")] == [[], [], []]
    assert first.run("meshd doctor").returncode == 1
    first.sh("systemctl start meshd-bus meshd")
    wait_until(lambda: sleepers(first), "the job to go on")
    end(first, job)
