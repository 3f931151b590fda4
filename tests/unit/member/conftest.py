import pytest

from meshd.config.fleet import Timings
from meshd.member.core.machine import MemberMachine
from meshd_protocol.messages import Beacon
from meshd_protocol.subjects import Subjects
from tests.unit.leader.rig import offer
from tests.unit.member.talk import EPOCH, ME


@pytest.fixture
def member():
    """It has two CPUs, follows EPOCH, and sent its first heartbeat at time 0."""
    member = MemberMachine(ME, offer(cpus=2), Subjects(), Timings())
    member.handle(Beacon(epoch=EPOCH, leader=ME, sent=0), 0)
    return member
