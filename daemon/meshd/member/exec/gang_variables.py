"""The variables that tell a replica its port, and a gang's part where it stands and who its peers are."""

from meshd.member.core.events import Run


def fixed(run: Run) -> dict[str, str]:
    lease = run.grant.lease
    port = {"MESHD_PORT": str(lease.claim.port)} if lease.claim and lease.claim.port else {}
    if lease.part is None:
        return port
    place = {"MESHD_RANK": str(lease.part.rank), "MESHD_GANG_SIZE": str(lease.part.size)}
    ports = ",".join(str(peer.port) for peer in run.grant.peers)
    return port | place | {"MESHD_PEERS": ",".join(_hosts(run)), "MESHD_PEER_PORTS": ports}


def defaults(run: Run) -> dict[str, str]:
    """What PyTorch reads. The job's `env` can override these."""
    part = run.grant.lease.part
    if part is None:
        return {}
    main = {"MASTER_ADDR": _hosts(run)[0], "MASTER_PORT": str(run.grant.peers[0].port)}
    # torchrun takes the default of each option from `PET_` and its name, and ignores the bare names.
    options = main | {
        "NNODES": str(part.size),
        "NODE_RANK": str(part.rank),
        "NPROC_PER_NODE": str(len(run.devices) or 1),
    }
    # With these, `init_process_group()` also works in a program that is started without torchrun.
    alone = {"RANK": str(part.rank), "WORLD_SIZE": str(part.size)}
    return main | alone | {f"PET_{name}": value for name, value in options.items()}


def _hosts(run: Run) -> list[str]:
    return [peer.address or peer.member for peer in run.grant.peers]
