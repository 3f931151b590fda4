import pytest

from meshd.config.fleet import Timings
from meshd.leader.election import Election
from meshd_protocol.messages import Beacon, Epoch, Incarnation

ME = Incarnation(name="me", id="me", start=1)


def following(successors, *, resigned=False):
    election = Election(ME, Timings(), now=0)
    leader = Incarnation(name="head", id="head", start=1)
    beacon = Beacon(
        epoch=Epoch(number=1, token="e"), leader=leader, sent=0, successors=successors, resigned=resigned
    )
    election.beacon(beacon, 0)
    return election


def campaigns(election, *, until, bus_back_at=0):
    """When it campaigns, on a bus that returns each echo at once."""
    times = []
    while (now := election.wake_at) <= until:
        if election.tick(now) and now >= bus_back_at and election.echo(now) is not None:
            times.append(now)
    return times


@pytest.mark.parametrize(
    ("successors", "resigned", "at"),
    [(["me"], False, 2), (["a", "b", "me"], False, 2.5), (["me"], True, 0), (["a", "me"], True, 0.25)],
)
def test_successors_campaign_once_and_in_the_order_that_the_beacon_gave(successors, resigned, at):
    assert campaigns(following(successors, resigned=resigned), until=30) == [at]


def test_a_daemon_that_the_beacon_does_not_list_goes_after_those_it_does():
    (at,) = campaigns(following(["a", "b"]), until=30)
    assert 2.5 <= at <= 2.75


def test_silence_counts_only_from_when_the_bus_came_back():
    assert campaigns(following(["me"]), until=30, bus_back_at=20) == [22]


def test_a_failed_campaign_gives_the_rival_time_for_a_beacon_and_is_tried_again():
    election = following(["me"])
    campaigns(election, until=3)
    election.lost(3)
    (at,) = campaigns(election, until=30)
    assert 3.5 < at < 5
