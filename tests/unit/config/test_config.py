import pytest

from meshd.config.daemon import load_config
from meshd_protocol.errors import ErrorCode, MeshdError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "member.toml"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cpu = 2", "unknown field 'cpu'; did you mean 'cpus'?"),
        ("[bus]\nserver = []", "bus: unknown field 'server'; did you mean 'servers'?"),
        ('[bus]\nservers = ["http://bus1"]', "bus.servers.0: a server is a URL such as"),
        ('[bus]\nservers = ["bus1:many"]', "bus.servers.0: "),
        ("cpus = -1", "cpus: should be greater than or equal to 0"),
        ('memory = "lots"', "memory: 'lots' is not a size"),
        ('fleet = "a.b"', "fleet: "),
        ("[timings]\nheartbeat = 2", "timings: timings must agree"),
        ("[programs.p]", "programs.p: a program is exactly one of"),
        ('[programs.p]\ncommand = "ls -l"', "programs.p.command: should be a list of arguments"),
        ('address = "ws1:8000"', "address: 'ws1:8000' is not a host name or an IP address"),
        ('address = "0.0.0.0"', "address: other machines cannot connect to 0.0.0.0"),
        ("ports = [3000, 2000]", "ports: should be the first and the last port"),
        ("ports = [2000, 70000]", "ports.1: should be less than or equal to 65535"),
        ('[engines]\nllamacpp = ["x"]', "engines: unknown field 'llamacpp'; did you mean 'llama.cpp'?"),
        ("name = ws1", "line 1"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_file_and_the_cause(path, text, cause):
    path.write_text(text)
    with pytest.raises(MeshdError) as refusal:
        load_config(path)
    (line,) = refusal.value.message.splitlines()
    assert refusal.value.code == ErrorCode.INVALID
    assert line.startswith(f"{path}: ")
    assert cause in line


@pytest.mark.parametrize("address", ["10.0.0.5", "ws1.lab.example", "fd00::5", "fe80::1%eth0"])
def test_an_address_is_a_name_or_an_ip_address_of_either_kind(path, address):
    path.write_text(f'address = "{address}"')
    assert load_config(path).address == address


def test_a_missing_file_is_an_error_and_not_the_defaults(path):
    with pytest.raises(MeshdError, match="No such file"):
        load_config(path)


def test_a_variable_overrides_one_key_and_leaves_the_rest_of_its_table(path, monkeypatch):
    path.write_text('name = "file"\n[bus]\nservers = ["bus1"]\nuser = "file"')
    monkeypatch.setenv("MESHD_CONFIG_NAME", "7")
    monkeypatch.setenv("MESHD_CONFIG_BUS__USER", "variable")
    config = load_config(path)
    assert (config.name, config.bus.user, config.bus.servers) == ("7", "variable", ["nats://bus1:4222"])


def test_a_password_is_not_shown(path):
    path.write_text('[bus]\npassword = "hunter2"')
    assert "hunter2" not in repr(load_config(path))


def test_a_password_of_digits_can_come_from_a_variable(monkeypatch):
    monkeypatch.setenv("MESHD_CONFIG_BUS__PASSWORD", "1234")
    assert load_config(None).bus.password.get_secret_value() == "1234"
