import pytest

from meshd.config.fleet import Timings
from meshd_protocol.errors import MeshdError
from meshd_protocol.models import validate


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"heartbeat": 2}, "lost_after is at least three heartbeats"),
        ({"beacon": "1s"}, "takeover is at least three beacons"),
        ({"takeover": 5}, "lost_after is at least takeover"),
        ({"journal_patience": 1}, "journal_patience is at least takeover"),
        ({"lease": 5}, "lease is at least lost_after plus takeover"),
        ({"heartbeat": 0}, "heartbeat: should be greater than 0"),
    ],
)
def test_timings_that_disagree_are_refused_with_the_rule(fields, rule):
    with pytest.raises(MeshdError, match=rule):
        validate(Timings, fields)


def test_rounding_does_not_refuse_timings_exactly_at_a_rule():
    fields = {"heartbeat": "100ms", "lost_after": 0.3, "beacon": 0.1, "takeover": 0.3}
    assert validate(Timings, fields).heartbeat == 0.1
