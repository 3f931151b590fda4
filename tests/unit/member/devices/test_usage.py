import pytest

from meshd.member.devices.probes.reading import Process, Sample
from meshd.member.devices.usage import OthersUse, UsageTracker

OURS, THEIRS = 1, 2


def device(used: int | None, busy: float | None, *processes: Process, **more: object) -> Sample:
    fields = {"memory_used": used, "utilization": busy, "processes": list(processes)} | more
    return Sample("a", 0, 0, memory=1000, **fields)


@pytest.mark.parametrize(
    ("sample", "others"),
    [
        (device(900, 1, Process(OURS, 880)), OthersUse(20, 0)),
        (device(400, 0.8, Process(THEIRS, 300)), OthersUse(400, 0.8)),
        (device(400, 0.8), OthersUse(400, 0.8)),
        (device(500, 1, Process(OURS, 400, 0.3), Process(THEIRS, 100, 0.6)), OthersUse(100, 0.6)),
        (device(400, 1, Process(OURS, 100), Process(THEIRS, 300)), OthersUse(300, 0.75)),
        (device(400, 1, Process(OURS, 100), Process(THEIRS, 300, graphics=True)), OthersUse(300, 0)),
        (device(900, 1, Process(OURS, None)), OthersUse(0, 0)),
        (device(900, 1, Process(OURS, None), Process(THEIRS, None)), OthersUse(None, None)),
        (device(900, 1, processes=None), OthersUse(None, None)),
        (device(350, 0, driver_holds_memory=True), OthersUse(0, 0)),
        (device(None, None, Process(THEIRS, 70)), OthersUse(70, None)),
    ],
)
def test_our_own_use_never_counts_as_others(sample: Sample, others: OthersUse):
    assert UsageTracker().others(sample, {OURS}, 0, held=True) == others


def test_the_load_that_an_item_leaves_behind_is_not_others():
    usage = UsageTracker()
    usage.others(device(500, 1, Process(OURS, 500)), {OURS}, 0, held=True)
    assert usage.others(device(0, 0.9), (), 1, held=False).utilization == 0
    assert usage.others(device(0, 0.9), (), 4, held=False).utilization == 0.9


def test_with_no_list_of_processes_all_use_is_others_once_no_item_has_the_device():
    usage, sample = UsageTracker(), device(400, 0.8, processes=None)
    seen = [usage.others(sample, {OURS}, now, held=now == 1) for now in (0, 1, 2, 5)]
    assert seen == [OthersUse(400, 0.8), OthersUse(), OthersUse(), OthersUse(400, 0.8)]


def test_a_process_that_idled_before_our_item_came_is_not_blamed_for_its_load():
    usage, notebook = UsageTracker(), Process(THEIRS, 200)
    usage.others(device(200, 0, notebook), {OURS}, 0, held=True)
    assert usage.others(device(300, 1, notebook, Process(OURS, 100)), {OURS}, 1, held=True) == OthersUse(
        200, 0
    )


@pytest.mark.parametrize(
    ("others", "share"),
    [
        (OthersUse(100, 0.6), 0.4),
        (OthersUse(750, 0.1), 0.25),
        (OthersUse(None, 0), 1),
        (OthersUse(None, None), None),
    ],
)
def test_the_share_is_what_the_scarcer_of_memory_and_time_leaves(others: OthersUse, share: float | None):
    assert others.share(1000) == share


GIB = 1 << 30


def card(used_gib: float, busy: float, *processes: Process, nvidia: bool = True) -> Sample:
    fields = {"memory_used": int(used_gib * GIB), "utilization": busy, "processes": list(processes)}
    return Sample("a", 0, 0, memory=24 * GIB, lists_all_users=nvidia, **fields)


@pytest.mark.parametrize(
    ("listed", "others"),
    [
        ([Process(OURS, GIB // 4)], 0),
        ([], 0),
        ([Process(0, 5 * GIB), Process(2**32 - 1, 2**60)], 0),
        ([Process(OURS, GIB // 4), Process(THEIRS, GIB, graphics=True)], GIB),
    ],
    ids=["managed memory", "an empty list", "a garbled list", "beside a desktop"],
)
def test_beside_an_item_only_others_listed_processes_count(listed, others):
    assert UsageTracker().others(card(20, 1, *listed), {OURS}, 0, held=True) == OthersUse(others, 0)
    assert UsageTracker().others(card(20, 1, *listed), (), 0, held=False) == OthersUse(20 * GIB, 1)


def test_use_that_comes_and_goes_with_an_item_evicts_it_only_twice():
    usage, server = UsageTracker(), Process(THEIRS, 10 * GIB, 0.9)

    def run_an_item(at: int, sample: Sample) -> OthersUse:
        usage.others(card(0, 0), (), at, held=False)
        return usage.others(sample, {OURS}, at + 5, held=True)

    seen = [run_an_item(10 * n, card(10, 0.9, server)) for n in range(4)]
    assert seen == [OthersUse(10 * GIB, 0.9)] * 2 + [OthersUse(0, 0)] * 2
    owner = Process(THEIRS + 1, 8 * GIB, 0.1)
    assert usage.others(card(18, 1, server, owner), {OURS}, 36, held=True).memory == 8 * GIB
    run_an_item(40, card(1, 1, Process(OURS, GIB)))
    assert run_an_item(50, card(10, 0.9, server)) == OthersUse(10 * GIB, 0.9)


def test_an_owner_who_stays_after_the_item_has_gone_is_believed_every_time():
    usage, game = UsageTracker(), card(10, 0.9, nvidia=False)
    for at in range(0, 50, 10):
        usage.others(card(0, 0, nvidia=False), (), at, held=False)
        assert usage.others(game, {OURS}, at + 1, held=True).memory == 10 * GIB
        usage.others(game, (), at + 2, held=False)
