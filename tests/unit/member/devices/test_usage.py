import pytest

from meshd.member.devices.probes.reading import Process, Sample
from meshd.member.devices.survey import OthersUse, UsageTracker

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
