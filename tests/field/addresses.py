"""Members on machines of their own, each of which resolves its name to 127.0.1.1 as Debian does."""

import pytest

from tests.field.site import Site
from tests.fleet.models.test_forward import exchange, forward


@pytest.fixture
def named(make_site) -> Site:
    """bus0 runs the bus, and a member that reaches it by name. ws gives its name as its `address`."""
    site = make_site(listen="0.0.0.0")
    hosts = {name: site.host(name) for name in ("bus0", "ws")}
    for name, host in hosts.items():
        others = "".join(f"{each.address} {other}\n" for other, each in hosts.items() if other != name)
        (file := site.folder / f"{name}.hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n{others}")
        script = f'hostname {name} && mount --bind {file} /etc/hosts && exec "$@"'
        host.within += ("unshare", "--mount", "--uts", "sh", "-c", script, "sh")
    site.start("bus0", bus={"servers": ["nats://bus0:4222"]})
    site.start("ws", bus={"servers": ["nats://bus0:4222"]}, address="ws")
    return site


def test_the_bus_host_gives_an_address_that_others_reach_and_gangs_get_its_interface(named):
    assert {name: each["address"] for name, each in named.members().items()} == {
        "bus0": named.bus.address,
        "ws": "ws",
    }
    job = named.submit(command=["sh", "-c", "echo $GLOO_SOCKET_IFNAME $NCCL_SOCKET_IFNAME"], gang=2)
    named.wait(job)
    assert [each["stdout"] for each in named.api("logs", job=job)["entries"]] == ["eth0 eth0\n"] * 2


def test_forward_reaches_a_service_on_another_machines_loopback(named):
    _, _, port = forward(named, members=["ws"])
    assert exchange(port, b" there") == b"ws there"
