import pytest

from meshd.member.owner.pacing import StartPacer


@pytest.mark.parametrize(("busy", "others_cpu"), [(False, 1), (True, 0.5)])
def test_leases_start_at_once_unless_a_busy_owner_wants_every_core(busy, others_cpu):
    pacer = StartPacer(2)
    pacer.observe(busy=busy, others_cpu=others_cpu)
    assert [pacer.take_turn(10) for _ in range(3)] == [0, 0, 0]


def test_a_crowded_member_starts_two_leases_a_second_for_each_slot_and_none_waits_long():
    pacer = StartPacer(2)
    pacer.observe(busy=True, others_cpu=0.97)
    assert [pacer.take_turn(10) for _ in range(5)] == [0, 0.25, 0.5, 0.5, 0.5]
    assert pacer.take_turn(11) == 0
