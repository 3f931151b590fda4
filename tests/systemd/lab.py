"""People on an installed fleet, in containers with addresses of their own: `make test-systemd`."""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.fleet.harness import wait_until
from tests.fleet.test_docs import blocks, file_name
from tests.systemd.container import CALM, CHECKOUT, Container, base_root, build_release, build_wheels, connect

README = CHECKOUT / "README.md"
PEOPLE = ("ann", "bob")


def as_user(name: str, script: str) -> str:
    return f"runuser -l {name} -c {shlex.quote(f'bash -e -o pipefail -c {shlex.quote(script)}')}"


def add_people(machine: Container) -> None:
    for uid, name in enumerate((*PEOPLE, "outsider"), 1500):
        machine.sh(f"useradd --create-home --uid {uid} --shell /bin/bash {name}; chmod 700 /home/{name}")


@pytest.fixture(scope="module")
def lab(tmp_path_factory: pytest.TempPathFactory):
    """Two machines that share /home, set up by the README's recipe."""
    folder = tmp_path_factory.mktemp("lab")
    (home := folder / "home").mkdir()
    (recipe,) = (text for _, text in blocks(README, "bash") if "meshd init" in text)
    with ExitStack() as stack:
        machines = [
            stack.enter_context(Container(base_root(), folder / name, home=home)) for name in ("bus1", "ws2")
        ]
        connect(*machines)
        build_wheels(folder / "wheels")
        for machine in machines:
            machine.install_package(folder / "wheels")
            add_people(machine)
        first, second = machines
        token = ""
        for line in recipe.splitlines():
            if "meshd join" in line:
                second.sh(line.replace("TOKEN", token))
            elif "meshd invite" in line:
                token = first.sh(line)
            else:
                for machine in machines if "every machine" in line else [first]:
                    machine.sh(line)
        for machine in machines:
            machine.sh(f"echo '{CALM}' >> /etc/meshd/member.toml; meshd install")
        yield machines


@pytest.mark.parametrize(("name", "where"), [("ann", 0), ("bob", 1)])
def test_each_person_runs_the_readmes_examples_and_owns_what_they_make(lab, name, where):
    machine = lab[where]
    assert machine.sh(as_user(name, "meshd whoami")) == name
    for language, text in blocks(README, "sh", "python"):
        if file := file_name(text):
            machine.sh(as_user(name, f"printf %s {shlex.quote(text)} > {file}"))
        else:
            machine.sh(
                as_user(name, text if language == "sh" else f"/opt/meshd/bin/python -c {shlex.quote(text)}")
            )
    (long_item,) = (text for _, text in blocks(README, "bash") if "--checkpoint" in text)
    job = machine.sh(as_user(name, f"echo 'print(\"trained\")' > train.py; {long_item}"))
    assert machine.sh(as_user(name, f"meshd results --follow {job}")) == "trained"

    made = machine.sh(f"cd /home/{name}; cat out/0/report.txt; cat b.lines; wc -l < vectors.jsonl")
    assert made.splitlines() == ["trained at 0.1 with seed 1", "5", "100000"]
    assert machine.sh(f"find /home/{name} ! -user {name}") == ""


@pytest.mark.parametrize("member", ["bus1", "ws2"])
def test_items_run_as_their_person_and_can_do_no_more_than_they_can(lab, member):
    def item(script):
        return lab[0].sh(as_user("ann", f"meshd run --members {member} -- sh -c '{script} 2>&1; :'"))

    assert item("id") == lab[0].sh("id ann")
    for path in ("/home/bob", "/root", "/etc/meshd/member.toml", "/var/lib/meshd"):
        assert "Permission denied" in item(f"ls {path}/ || cat {path}")
    assert "Read-only" in item("touch /var/cache/x /srv/x")
    assert lab[0].sh(f"meshd run --members {member} --scratch -- id -un").startswith("meshd-6")


def test_a_shell_on_another_machine_is_its_persons_own(lab):
    script = 'test -O $(tty) && echo "<$(id -un) $PWD $MESHD_MEMBER>"'
    shown = lab[0].sh(as_user("ann", f"echo {shlex.quote(script)} | meshd shell --members ws2"))
    assert "<ann /home/ann ws2>" in shown


def test_work_is_private_and_the_journal_tells_who_did_what(lab):
    first, second = lab
    job = first.sh(as_user("ann", "meshd submit --env TOKEN=hers -- sleep 600"))
    for command in (f"logs {job}", f"cancel {job}", f"retry {job} -- env", "cordon ws2", "user add eve"):
        assert second.run(as_user("bob", f"meshd {command}")).returncode == 2
    assert re.search(rf"(?m)^{job} .* ann .* -$", second.sh(as_user("bob", "meshd jobs")))
    refused = first.run(as_user("outsider", "meshd run -- true"))
    assert (refused.returncode, "meshd-submit" in refused.stderr) == (2, True)
    second.sh(f"meshd cancel {job}")

    def story(user):
        return "".join(
            each.sh(f"journalctl -u meshd -o cat MESHD_JOB={job} MESHD_USER={user}") for each in lab
        )

    wait_until(lambda: "job admitted" in story("ann") and "job cancelled" in story("root"), "the journal")


def test_python_work_leaves_a_private_home_that_its_items_cannot_read(lab):
    machine, home = lab[1], "/home/outsider"
    token = machine.sh("meshd user add visitor")
    script = """
import rates
from meshd import Client
with Client() as fleet, fleet.executor() as pool:
    data = fleet.put(bytes(1 << 20))
    print(*pool.submit(lambda given: (len(given) * rates.RATE, rates.__file__), data).result())
"""
    printed = machine.sh(
        as_user(
            "outsider",
            f"""meshd login {token} >/dev/null; echo 'RATE = 2' > rates.py
            /opt/meshd/bin/python -c {shlex.quote(script)}
            python3 -m venv --without-pip own; . own/bin/activate
            meshd run --scratch -- python -c 'import sys; print(sys.prefix)'""",
        )
    )
    value, module, prefix = printed.split()[-3:]
    assert (value, home in printed) == (str(2 << 20), False)
    assert "meshd/modules" in module
    assert "meshd/environments" in prefix


def test_a_token_lets_someone_in_and_removal_shuts_both_ways_in(lab):
    first, second = lab
    bus = first.show("MainPID", "meshd-bus")
    token = second.sh("meshd user add guest")
    assert second.sh(as_user("outsider", f"meshd login {token}; meshd run --scratch -- id -un")).startswith(
        "meshd-6"
    )
    first.sh("meshd user remove guest; meshd user remove bob")
    assert "Authorization Violation" in second.run(as_user("outsider", "meshd jobs")).stderr
    assert "bob was removed" in second.run(as_user("bob", "meshd jobs")).stderr
    assert first.show("MainPID", "meshd-bus") == bus


def test_the_last_release_is_upgraded_in_place_by_the_changelogs_steps(tmp_path: Path):
    build_release(tmp_path / "old")
    build_wheels(tmp_path / "new")
    with Container(base_root(), tmp_path / "first") as machine:
        machine.install_package(tmp_path / "old")
        add_people(machine)
        machine.sh(f"""
            systemctl disable --now nats-server
            meshd init /root/lab --bus localhost --allow-adhoc
            echo '{CALM}' >> /root/lab/member.toml
            meshd install /root/lab/member.toml
            usermod -aG meshd-submit ann; usermod -aG meshd-submit bob
            install -d -o outsider /home/outsider/.config/meshd
            install -o outsider /root/lab/client.toml /home/outsider/.config/meshd/
            cp -a /opt/meshd /opt/old
        """)
        submit = (
            "echo sent > data; meshd submit --send data --collect out -- sh -c '{}; cp data out; echo ran'"
        )
        ended = machine.sh(as_user("ann", submit.format("true")))
        machine.sh(f"meshd wait {ended}")
        running = machine.sh(as_user("outsider", submit.format("until [ -e /srv/go ]; do sleep 0.1; done")))

        machine.sh("systemctl stop meshd")
        machine.install_package(tmp_path / "new")
        machine.sh("meshd install /etc/meshd/member.toml; touch /srv/go")

        for name, job in (("ann", ended), ("outsider", ended), ("outsider", running)):
            read = f"meshd results --follow {job}; meshd fetch {job} got{job}; cat got{job}/0/out"
            assert machine.sh(as_user(name, read)).split() == ["ran", "sent"]
        assert machine.run(as_user("bob", f"meshd results {ended}")).returncode == 2
        assert [machine.sh(as_user(name, "meshd whoami")) for name in ("ann", "outsider")] == [
            "ann",
            "submitter",
        ]
        old_client = "/opt/old/bin/python -m meshd run --cwd / -- id -un"
        assert machine.sh(as_user("outsider", old_client)) == "meshd-job"
        assert machine.sh(as_user("ann", "meshd run --scratch -- id -un")).startswith("meshd-6")
        machine.sh("meshd user add new; meshd user remove submitter; meshd doctor")
        assert machine.run(as_user("outsider", "meshd jobs")).returncode == 3
