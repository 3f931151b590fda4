import pytest
from platformdirs import user_config_path

from meshd.base.paths import may_name_a_fleet
from meshd.client.discovery import find_fleet
from meshd_protocol.errors import MeshdError


@pytest.fixture
def client_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("MESHD_FLEET", raising=False)
    path = user_config_path("meshd", ensure_exists=True) / "client.toml"
    path.write_text('fleet = "lab"\n[bus]\nservers = ["127.0.0.1:1"]\npassword = "secret"\nca = "ca.pem"')
    return path


def test_the_file_names_the_fleet_and_files_beside_it(client_file):
    found = find_fleet()
    assert (found.fleet, found.bus.servers) == ("lab", ["nats://127.0.0.1:1"])
    assert found.bus.ca == str(client_file.with_name("ca.pem"))
    assert find_fleet(fleet="other").fleet == "other"


def test_an_argument_beats_the_environment_which_beats_the_file(client_file, monkeypatch):
    monkeypatch.setenv("NATS_URL", "nats://127.0.0.1:2, nats://127.0.0.1:3")
    monkeypatch.setenv("NATS_USER", "ann")
    assert find_fleet().bus.servers == ["nats://127.0.0.1:2", "nats://127.0.0.1:3"]
    named = find_fleet("nats://127.0.0.1:4")
    assert (named.bus.servers, named.bus.user) == (["nats://127.0.0.1:4"], "ann")


def test_the_files_password_is_not_sent_to_another_server(client_file):
    assert find_fleet("nats://127.0.0.1:4").bus.password is None


@pytest.mark.parametrize(
    ("text", "cause"), [("[bus", "Expected"), ("[buss]", "did you mean 'bus'"), ("", "names no servers")]
)
def test_a_bad_file_is_an_error_and_not_passed_over(client_file, text, cause):
    client_file.write_text(text)
    with pytest.raises(MeshdError, match=f"client.toml: .*{cause}"):
        find_fleet()


def test_an_inline_certificate_is_not_taken_for_a_file_name(client_file):
    client_file.write_text('[bus]\nservers = ["127.0.0.1:1"]\nca = "-----BEGIN CERTIFICATE-----"')
    assert find_fleet().bus.ca == "-----BEGIN CERTIFICATE-----"


def test_a_folder_that_cannot_be_read_does_not_pass_for_having_no_fleet(client_file):
    assert may_name_a_fleet()
    client_file.unlink()
    client_file.parent.rmdir()
    client_file.parent.symlink_to(client_file.parent)
    assert may_name_a_fleet()
    with pytest.raises(MeshdError, match=r"client\.toml: Too many levels"):
        find_fleet()
