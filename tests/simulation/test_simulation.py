"""A quick set of seeds, and proof that the simulation can fail."""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from meshd_protocol.api import SetUserRequest
from meshd_protocol.messages import Heartbeat, Orders
from tests.simulation.store import Store
from tests.simulation.violation import ViolationError
from tests.simulation.world import World

SEEDS = range(100)


@cache
def seen(seed):
    return World(seed).run()


@pytest.mark.parametrize("seed", SEEDS)
def test_every_invariant_holds(seed):
    assert seen(seed)["events"]


def test_the_quick_seeds_meet_every_kind_of_fault():
    """A simulation in which nothing happened would pass too."""
    outcomes = {"lost", "marked", "evicted", "snapshotted", "forgotten", "names refused"}
    outcomes |= {"peers lost", "gangs charged", "ports taken", "services restored", "snapshots failed"}
    outcomes |= {"jobs retried", "files uploaded", "uploads purged", "items preempted", "limits reached"}
    outcomes |= {"appended", "closed", "discarded", "inputs trimmed"}
    outcomes |= {"pipelines done", "stages carried", "dropped", "held", "updated"}
    unseen = outcomes | World(0).faults.strikes.keys()
    for seed in SEEDS:
        if unseen:
            unseen -= seen(seed).keys()
    assert not unseen


class UnfencedStore(Store):
    def fence_admits(self, append):
        return True


class WorldWithoutFence(World):
    def __init__(self, seed):
        super().__init__(seed, store=UnfencedStore())


class WorldWithoutAdoption(World):
    """No leader gets to hear of a lease from an earlier epoch."""

    def publish(self, sender, message):
        if isinstance(message, Heartbeat):
            current = [lease for lease in message.leases if lease.epoch == message.epoch]
            message = message.model_copy(update={"leases": current})
        super().publish(sender, message)


class WorldWithHastyGangs(World):
    """Every part is told to run as soon as it is granted."""

    def publish(self, sender, message):
        if isinstance(message, Orders):
            grants = [
                each.model_copy(update={"lease": each.lease.model_copy(update={"waiting": False})})
                for each in message.grants
            ]
            message = message.model_copy(update={"grants": grants})
        super().publish(sender, message)


class WorldWithoutLimits(World):
    """No leader gets to hear of a limit."""

    def __init__(self, seed):
        super().__init__(seed)
        ask = self.client.ask

        def unlimited(request, *rest):
            ask(SetUserRequest(user=request.user) if isinstance(request, SetUserRequest) else request, *rest)

        self.client.ask = unlimited


def first_violation(world, pattern=""):
    """A broken world can break several invariants, so which one comes first depends on the seed."""
    for seed in SEEDS:
        try:
            world(seed).run()
        except ViolationError as error:
            if re.search(pattern, str(error)):
                return error
    return None


@pytest.mark.thorough
def test_it_catches_a_removed_fence():
    assert first_violation(WorldWithoutFence, "one epoch has one leader")


@pytest.mark.thorough
def test_it_catches_removed_adoption():
    assert first_violation(WorldWithoutAdoption, r"went to m\d while m\d holds them")


def test_it_catches_a_limit_that_is_passed():
    assert first_violation(WorldWithoutLimits, "more than their limits")


def test_it_catches_a_part_that_does_not_wait_for_its_peers():
    seed = next(seed for seed in SEEDS if seen(seed)["parts run"])
    with pytest.raises(ViolationError, match="only when all have held their claims"):
        WorldWithHastyGangs(seed).run()


@pytest.mark.thorough
def test_a_failure_names_the_seed_that_replays_it():
    first = first_violation(WorldWithoutAdoption)
    seed = int(first.__notes__[0].split("--first ")[1].split()[0])
    with pytest.raises(ViolationError) as again:
        WorldWithoutAdoption(seed).run()
    assert (str(again.value), again.value.__notes__) == (str(first), first.__notes__)


@pytest.mark.thorough
def test_a_seed_gives_the_same_events_in_any_process():
    def trace(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--first", "1", "--seeds", "3", "--trace"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)
        *events, summary = output.splitlines()
        assert summary.startswith("3 seeds, 0 failed")
        return events

    assert trace("1") == trace("2")
