"""A replica's port and output, and the variables of a gang's parts."""

import socket
import sys

from meshd.runner.channel import KEPT_BYTES
from tests.fleet.harness import wait_until
from tests.fleet.programs import shell
from tests.fleet.slots.reading import entries, printed

LISTENER = """
import os, socket, sys, time
print("loading", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.02)
with socket.create_server(("127.0.0.1", int(os.environ["MESHD_PORT"]))):
    time.sleep(600)
"""


def test_a_replica_waits_for_its_port_and_is_ready_only_once_it_listens_there(solo, tmp_path):
    daemon = solo.daemons["a"]
    port = daemon.config["ports"][0]
    with socket.create_server(("127.0.0.1", port)):
        job = solo.submit(command=[sys.executable, "-c", LISTENER, str(tmp_path / "loaded")], replicas=1)
        wait_until(lambda: "another program has a lease's port" in daemon.log(), "the port to be refused")
        assert (solo.api("endpoints", job=job)["urls"], entries(solo, job)) == ([], [])
    wait_until(lambda: printed(solo, job, "stdout"), "the replica to start")
    assert solo.api("endpoints", job=job)["urls"] == []
    (tmp_path / "loaded").touch()
    urls = wait_until(lambda: solo.api("endpoints", job=job)["urls"], "the replica to be ready")
    # The member has no address configured, so this is its end of the bus connection.
    assert urls == [f"http://127.0.0.1:{port}"]


def test_a_replica_that_ends_leaves_the_latest_of_its_output(solo):
    script = (
        f"[ $MESHD_START = 1 ] || exec sleep 600; yes | head -c {40 * KEPT_BYTES}; echo the cause; exit 3"
    )
    job = solo.submit(**shell(script), replicas=1)
    wait_until(lambda: any(each.get("error") for each in entries(solo, job)), "the replica to end")
    assert printed(solo, job, "stdout") == ("y\n" * KEPT_BYTES + "the cause\n")[-KEPT_BYTES:]


def test_a_gangs_parts_get_what_torchrun_reads(team):
    job = team.submit(**shell("env"), gang=2, env={"PET_NPROC_PER_NODE": "3", "MESHD_RANK": "9"})
    team.wait(job)
    lines = [printed(team, job, "stdout", rank=rank).splitlines() for rank in (0, 1)]
    parts = [dict(line.split("=", 1) for line in each) for each in lines]
    main = parts[0]["MESHD_PORT"]
    for rank, seen in enumerate(parts):
        wanted = {
            **dict.fromkeys(("MESHD_RANK", "RANK", "PET_NODE_RANK"), str(rank)),
            **dict.fromkeys(("MESHD_GANG_SIZE", "WORLD_SIZE", "PET_NNODES"), "2"),
            **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), "127.0.0.1"),
            **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), main),
            "MESHD_PEERS": "127.0.0.1,127.0.0.1",
            "MESHD_PEER_PORTS": f"{main},{parts[1]['MESHD_PORT']}",
            "PET_NPROC_PER_NODE": "3",
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1)),
        }
        assert {name: seen.get(name) for name in wanted} == wanted
