"""What services, gangs and models add to a lease's launch: variables, an engine's command, and a port."""

import asyncio
import errno
import socket

from meshd.config.daemon import Config
from meshd.member.core.events import Run
from meshd.serving import engines
from meshd_protocol.errors import invalid
from meshd_protocol.resources import Claim

_LOOPBACK = "127.0.0.1"
_FIRST_PAUSE, _MAX_PAUSE = 0.02, 0.5
_CONNECT_SECONDS = 1


def identity_variables(run: Run) -> dict[str, str]:
    """Tells a replica its port, and a gang's part its rank and its peers. The job cannot override these."""
    lease = run.grant.lease
    port = {"MESHD_PORT": str(lease.claim.port)} if lease.claim and lease.claim.port else {}
    if lease.part is None:
        return port
    place = {"MESHD_RANK": str(lease.part.rank), "MESHD_GANG_SIZE": str(lease.part.size)}
    ports = ",".join(str(peer.port) for peer in run.grant.peers)
    return port | place | {"MESHD_PEERS": ",".join(_hosts(run)), "MESHD_PEER_PORTS": ports}


def torch_variables(run: Run) -> dict[str, str]:
    """What PyTorch reads to find a gang's peers. The job's `env` can override these."""
    part = run.grant.lease.part
    if part is None:
        return {}
    main = {"MASTER_ADDR": _hosts(run)[0], "MASTER_PORT": str(run.grant.peers[0].port)}
    # torchrun takes the default of each option from `PET_` and its name, and ignores the bare names.
    nodes = {"NNODES": str(part.size), "NODE_RANK": str(part.rank)}
    options = main | nodes | {"NPROC_PER_NODE": str(len(run.devices) or 1)}
    # With these, `init_process_group()` also works in a program that is started without torchrun.
    alone = {"RANK": str(part.rank), "WORLD_SIZE": str(part.size)}
    return main | alone | {f"PET_{name}": value for name, value in options.items()}


def _hosts(run: Run) -> list[str]:
    return [peer.address or peer.member for peer in run.grant.peers]


def engine_command(
    run: Run, claim: Claim, address: str | None, config: Config
) -> engines.EngineCommand | None:
    """The command that serves the job's model. None for any other job."""
    grant, part = run.grant, run.grant.lease.part
    if run.job.model is None:
        return None
    if grant.model is None or grant.placement is None or claim.port is None:
        raise invalid("the leader gave the model no placement; upgrade the leader")
    rank, host, cpus = part.rank if part else 0, address or _LOOPBACK, claim.millicpus / 1000
    params = engines.EngineParams(
        grant.model, grant.placement, rank, grant.peers, claim.port, host, run.job.args, cpus
    )
    return engines.build_command(params, config.engines)


async def wait_until_ready(run: Run, hosts: list[str], port: int) -> str:
    """Probes a replica's port for however long it takes, and returns the first host that answers."""
    probe, pause = engines.ready if run.job.model else _accepts, _FIRST_PAUSE
    while True:
        await asyncio.sleep(pause)
        for host in hosts:
            if await probe(host, port):
                return host
        pause = min(_MAX_PAUSE, pause * 1.25)


class PortTakenError(Exception):
    """Another program has the lease's port."""


async def bindable_hosts(address: str | None, port: int) -> list[str]:
    """Where a program could listen on the port, the member's address first. Raises `PortTakenError`."""
    # An address that is not this machine's own, as behind NAT, is left out.
    hosts = dict.fromkeys((address or _LOOPBACK, _LOOPBACK))
    # In a thread, since the address may be a name to look up.
    return [host for host in hosts if await asyncio.to_thread(_can_bind, host, port)]


async def _accepts(host: str, port: int) -> bool:
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, port)
    except OSError:
        return False
    # With nobody listening, a connection can be given this very port as its own end, and meet itself.
    itself = transport.get_extra_info("sockname") == transport.get_extra_info("peername")
    transport.close()
    return not itself


def _can_bind(host: str, port: int) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            # As servers do, so that the closed connections of an earlier replica do not count.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortTakenError from None
        return False
    return True
