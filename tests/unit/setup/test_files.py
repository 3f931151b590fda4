"""What `init` writes, what `install` would write, and the examples."""

import stat
import subprocess
from pathlib import Path

import pytest

from meshd.bus import accounts
from meshd.bus.server import server_version
from meshd.client.tokens import new_password
from meshd.config.daemon import load_config
from meshd.setup import bus_config
from meshd.setup.fleet_files import create
from meshd.setup.hosts import BusHost, parse_hosts
from meshd.setup.installer import IMPORT_CHECK
from meshd.setup.layout import BUS_FILE, BUS_STORE, MEMBER_FILE, Layout, lay_out
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import Logins
from meshd_protocol.subjects import Subjects
from tests.fleet.harness import Sandbox, find_server

EXAMPLES = Path(__file__).parents[3] / "config"
# Set aside for documentation, so no machine has it. Nothing here connects.
ELSEWHERE = "192.0.2.1"


def init(folder: Path, hosts: str) -> Path:
    create(folder, parse_hosts(hosts), allow_adhoc=False)
    return folder / "member.toml"


def write_under(root: Path, layout: Layout) -> None:
    for path, file in layout.files.items():
        (target := root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        target.write_text(file.text)


@pytest.mark.parametrize("name", ["workstation.toml", "gpu-server.toml"])
def test_an_example_member_loads(name: str):
    assert load_config(EXAMPLES / name).programs


def test_the_example_bus_loads_and_is_what_init_writes(tmp_path: Path):
    example = (EXAMPLES / "bus.conf").read_text()
    init(tmp_path, "bus1")
    version = server_version(find_server())
    (tmp_path / "example.conf").write_text(
        placed := bus_config.localize(example, tmp_path, tmp_path, version)
    )
    passwords = {"MESHD_MEMBER_PASSWORD": "one", "MESHD_SUBMITTER_PASSWORD": "other"}
    subprocess.run([find_server(), "-t", "-c", tmp_path / "example.conf"], env=passwords, check=True)

    def settings(text: str) -> list[str]:
        return [line for line in text.splitlines() if "password" not in line and line[:1] != "#"]

    written = bus_config.localize((tmp_path / "bus-1.conf").read_text(), tmp_path, tmp_path, version)
    assert settings(placed) == settings(written)


def test_hosts_are_names_or_addresses_with_a_port_or_none():
    assert parse_hosts("Bus1.lab, 10.0.0.5:5000,[fd00::5]") == [
        BusHost("bus1.lab"),
        BusHost("10.0.0.5", 5000),
        BusHost("fd00::5"),
    ]


@pytest.mark.parametrize("text", ["", "a,b", "a,a,b", "a:0", "a:65000", "a:x", 'a"b', "nats://a", "0.0.0.0"])
def test_a_mistake_in_the_hosts_is_refused(text: str):
    with pytest.raises(MeshdError, match="--bus"):
        parse_hosts(text)


def test_init_writes_private_files_and_keeps_each_secret_to_those_who_need_it(tmp_path: Path):
    config = load_config(init(tmp_path, "a,b,c"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    assert (config.bus.replicas, config.allow_adhoc, config.run.user) == (3, False, "meshd-job")
    assert config.bus.password.get_secret_value() not in (tmp_path / "client.toml").read_text()
    assert [path.name for path in tmp_path.iterdir() if "PRIVATE KEY" in path.read_text()] == ["bus.key"]


def test_init_writes_nothing_if_one_of_its_files_exists(sandbox: Sandbox, tmp_path: Path):
    (tmp_path / "bus.key").write_text("mine")
    assert "never overwrites" in sandbox.cli("init", tmp_path, "--bus", "bus1", code=2).stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"bus.key": "mine"}


def test_sync_interval_follows_the_servers_version(tmp_path: Path):
    init(tmp_path, "bus1")
    new = bus_config.localize((tmp_path / "bus-1.conf").read_text(), tmp_path, tmp_path, (2, 10, 0))
    assert "\n  sync_interval: always\n" in new
    assert "\n  # sync_interval: always\n" in bus_config.localize(new, tmp_path, tmp_path, (2, 9, 25))


def test_a_later_machine_gets_the_member_and_no_bus(tmp_path: Path):
    alone = init(tmp_path / "fleet", ELSEWHERE).rename(tmp_path / "member.toml")
    layout = lay_out(alone, root=tmp_path)
    assert layout.bus is None
    assert [path for path in layout.files if path.is_relative_to("/etc/meshd")] == [MEMBER_FILE]


def test_a_bus_host_gets_its_own_server_and_no_secret_is_open_to_all(tmp_path: Path):
    layout = lay_out(init(tmp_path / "fleet", f"{ELSEWHERE}:1,127.0.0.1,{ELSEWHERE}:2"), root=tmp_path)
    assert "server_name: bus-2" in layout.files[BUS_FILE].text
    assert str(tmp_path) not in layout.files[BUS_FILE].text
    secrets = [file for file in layout.files.values() if "password" in file.text or "PRIVATE" in file.text]
    assert [file.mode for file in secrets] == [0o640] * 3


def test_a_bus_host_without_the_bus_files_is_told_so(sandbox: Sandbox, tmp_path: Path):
    member = init(tmp_path / "fleet", f"127.0.0.1:{sandbox.reserve_port()}")
    with pytest.raises(MeshdError, match="bring the whole folder"):
        lay_out(member.rename(tmp_path / "member.toml"), root=tmp_path)


@pytest.mark.parametrize(
    ("folders", "hosts", "cause"),
    [
        (
            [],
            f"127.0.0.1,{ELSEWHERE}:1,{ELSEWHERE}:2",
            "a bus of one host, and this configuration is for several",
        ),
        (["$SYS/_js_/_meta_"], "127.0.0.1", "a bus of several hosts, and this configuration is for one"),
    ],
)
def test_install_refuses_a_store_of_the_other_kind(
    tmp_path: Path, folders: list[str], hosts: str, cause: str
):
    for folder in ("MESHD/streams/meshd_JOURNAL", *folders):
        (tmp_path / BUS_STORE.relative_to("/") / "jetstream" / folder).mkdir(parents=True)
    with pytest.raises(MeshdError, match=cause):
        lay_out(init(tmp_path / "fleet", hosts), root=tmp_path)


def test_install_repeats_itself_but_never_replaces_settings(tmp_path: Path):
    layout = lay_out(member := init(tmp_path / "one", "127.0.0.1"), root=tmp_path)
    write_under(tmp_path, layout)
    assert lay_out(member, root=tmp_path).files == layout.files
    with pytest.raises(MeshdError, match="never overwrites"):
        lay_out(init(tmp_path / "other", "127.0.0.1"), root=tmp_path)


@pytest.mark.parametrize("folder", ["data", "/data\\nUser=root", "/a/../etc"])
def test_a_writable_path_that_a_unit_cannot_hold_is_refused(tmp_path: Path, folder: str):
    member = init(tmp_path, ELSEWHERE)
    member.write_text(member.read_text().replace("writable = []", f'writable = ["{folder}"]'))
    with pytest.raises(MeshdError, match=r"absolute|cannot hold"):
        lay_out(member, root=tmp_path)


def test_a_file_beside_member_toml_is_not_silently_left_behind(tmp_path: Path):
    (member := tmp_path / "member.toml").write_text(f'[bus]\nservers = ["{ELSEWHERE}"]\nca = "ca.pem"')
    with pytest.raises(MeshdError, match="absolute paths"):
        lay_out(member, root=tmp_path)


def test_the_check_that_an_account_can_run_meshd_passes_for_this_one():
    subprocess.run(IMPORT_CHECK, cwd="/", check=True)


def test_the_doctor_names_a_fix_for_each_fault(sandbox: Sandbox, tmp_path: Path):
    member = init(tmp_path, f"127.0.0.1:{sandbox.reserve_port()}")
    text = member.read_text().replace("meshd-job", "no-such-account").replace("[]", '["/no/such"]')
    member.write_text(f'{text}\n[programs.p]\ncommand = ["no-such-program"]\n')
    member.chmod(0o644)
    findings = sandbox.cli("doctor", "--config", member, "--json", code=1).json()
    fixed = {each["check"] for each in findings if each["state"] == "failed" and each["fix"]}
    assert fixed == {"credentials", "run user", "writable", "program p", "fleet"}


FORMAT_1_ACCOUNTS = """\
accounts {
  # The daemons. They trust each other, and own the streams.
  MEMBERS {
    jetstream: enabled
    users: [{ user: member, password: "one" }]
    exports: [
      { service: "meshd.api.*", accounts: [SUBMITTERS] }
      { service: "meshd.submit", accounts: [SUBMITTERS] }
      { stream: "meshd.events.*", accounts: [SUBMITTERS] }
    ]
  }
  SUBMITTERS {
    users: [{
      user: submitter, password: "other"
      permissions { publish: ["meshd.api.*", "meshd.submit", "_INBOX.>"] }
    }]
    imports: [
      { service: { account: MEMBERS, subject: "meshd.api.*" } }
      { service: { account: MEMBERS, subject: "meshd.submit" } }
      { stream: { account: MEMBERS, subject: "meshd.events.*" } }
    ]
  }
}
"""


@pytest.mark.parametrize("shared", [True, False])
def test_an_installed_bus_of_format_1_runs_with_todays_accounts(tmp_path: Path, shared: bool):
    hashed = new_password()[1]
    machines = {"members": {'a "b" $c.d': hashed}, "invitations": {"e": hashed}, "shared_by_members": shared}
    logins = Logins(passwords={"zoë.b": "third"}, shared=shared, **machines)
    today = accounts.render(Subjects(), "member", "one", "other", clustered=False)
    old, new = (accounts.with_logins(text, logins, Subjects(), "own") for text in (FORMAT_1_ACCOUNTS, today))
    assert old.splitlines()[2:] == new.splitlines()[2:]
    assert ('password: "other"' in old, "meshd.from.zo%C3%AB%2Eb.api.*" in old) == (shared, True)
    assert ('password: "one"' in old) == shared
    (tmp_path / "bus.conf").write_text(old)
    subprocess.run([find_server(), "-t", "-c", tmp_path / "bus.conf"], check=True)
