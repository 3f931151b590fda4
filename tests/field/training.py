"""Real PyTorch across two machines. `make test-torch` runs it."""

import json
from pathlib import Path

import pytest

from tests.field.addresses import named  # noqa: F401
from tests.fleet.harness import wait_until

BIN = Path(__file__).parents[2] / ".venv/suites/torch/bin"


@pytest.mark.parametrize("launcher", ["python", "torchrun"])
@pytest.mark.parametrize("first", ["bus0", "ws"])
def test_gloo_averages_gradients(named, launcher, first):  # noqa: F811
    # The member that is preferred is rank 0.
    named.daemons[first].config["labels"] = {"first": "yes"}
    named.daemons[first].stop()
    named.daemons[first].start()
    wait_until(lambda: named.members()[first]["labels"], "its label")
    named.wait_up(first)
    command = [str(BIN / launcher), str(Path(__file__).with_name("averaging.py"))]
    job = named.submit(command=command, gang=2, attempts=1, prefer={"first": "yes"})
    state, entries = named.wait(job, 120)["state"], named.api("logs", job=job)["entries"]
    assert state == "done", entries
    printed = [json.loads(each["stdout"].splitlines()[-1]) for each in entries]
    peers = [named.members()[name]["address"] for name in (first, *{"bus0", "ws"} - {first})]
    assert printed == [[2.0, 2, ",".join(peers)]] * 2
