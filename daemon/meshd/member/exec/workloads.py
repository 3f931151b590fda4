"""What services, gangs and models add to a lease's launch: variables, an engine's command, and a port."""

import errno

from meshd.base.network import Interface, bind_error
from meshd.config.daemon import Config
from meshd.member.core.events import Run
from meshd.serving import engines
from meshd_protocol import services
from meshd_protocol.errors import invalid
from meshd_protocol.hosts import LOOPBACK
from meshd_protocol.resources import Claim


def identity_variables(run: Run) -> dict[str, str]:
    """Tells a replica its port and key, and a gang's part its rank and peers. The job cannot change them."""
    lease = run.grant.lease
    port = {"MESHD_PORT": str(lease.claim.port)} if lease.claim and lease.claim.port else {}
    port |= services.key_variables(run.job, run.grant.secret)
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
    alone = {"RANK": str(part.rank), "WORLD_SIZE": str(part.size), "NODE_RANK": str(part.rank)}
    # Without these, accelerate and Lightning each train a copy of their own.
    alone |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return main | alone | {f"PET_{name}": value for name, value in options.items()}


def socket_variables(run: Run, interface: Interface) -> dict[str, str]:
    """Keeps Gloo and NCCL to the member's address. Gloo would bind its host name's, often 127.0.1.1."""
    if run.grant.lease.part is None or interface.name is None:
        return {}
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface.name)


def _hosts(run: Run) -> list[str]:
    return [peer.address or peer.member for peer in run.grant.peers]


def engine_command(run: Run, claim: Claim, host: str, config: Config) -> engines.EngineCommand | None:
    """The command that serves the job's model. None for any other job."""
    grant, part, job = run.grant, run.grant.lease.part, run.job
    if job.model is None:
        return None
    if grant.model is None or grant.placement is None or claim.port is None or not grant.secret:
        raise invalid("the leader gave the model no placement or no key; upgrade the leader")
    numbers = config.devices.vulkan
    if numbers and (unknown := [each.key for each in claim.devices if each.key not in numbers]):
        raise invalid(f"[devices.vulkan] lacks {unknown[0]}")
    vulkan = [numbers[each.key] for each in claim.devices if numbers]
    rank, cpus, name = part.rank if part else 0, claim.millicpus / 1000, services.served_name(job)
    params = engines.EngineParams(
        grant.model, grant.placement, rank, grant.peers, claim.port, host, job.args, cpus, name, vulkan
    )
    return engines.build_command(params, config.engines)


class PortTakenError(Exception):
    """Another program has the lease's port."""


def bindable_hosts(address: str, port: int) -> list[str]:
    """Where a program could listen on the port, the member's address first. Raises `PortTakenError`."""
    errors = {host: bind_error(host, port) for host in (address, LOOPBACK)}
    if errno.EADDRINUSE in errors.values():
        raise PortTakenError
    # An address that is not this machine's own, as behind NAT, is left out.
    return [host for host, error in errors.items() if not error]
