"""Which records a page of results holds."""

import pytest

from meshd_protocol.answers import cursor_text
from meshd_protocol.ranges import Ranges
from tests.unit.leader.rig import Rig


def items_of(page):
    return [item for source in page.sources for item in source.items]


def cursor_after(page):
    return cursor_text(page.delivered | Ranges.of(items_of(page)))


@pytest.mark.parametrize(
    ("options", "items"), [({}, [0, 2, 3]), ({"in_order": True}, [0]), ({"failed": True}, [3])]
)
def test_a_page_holds_the_settled_items_that_were_asked_for(options, items):
    rig = Rig({"a": 4})
    job = rig.submit(count=4, attempts=1)
    rig.finish("a", which=3, ok=False)
    rig.finish("a", which=2)
    rig.finish("a")
    page = rig.ask("results", job=job, **options)
    assert (items_of(page), page.final) == (items, False)


def test_a_cursor_carries_on_under_a_new_leader():
    rig = Rig({"a": 2})
    job = rig.submit(count=2)
    rig.finish("a", which=1)
    cursor = cursor_after(rig.ask("results", job=job))
    rig.elect()
    ticket = rig.request("results", job=job, cursor=cursor, wait=30)
    assert ticket not in rig.replies
    rig.finish("a")
    assert (items_of(rig.replies[ticket]), rig.replies[ticket].final) == ([0], True)


def test_only_the_last_page_of_a_long_job_is_final():
    rig = Rig({"a": 1})
    job = rig.submit(count=300)
    for _ in range(300):
        rig.finish("a")
    first = rig.ask("results", job=job)
    second = rig.ask("results", job=job, cursor=cursor_after(first))
    assert (first.final, second.final) == (False, True)
    assert items_of(first) + items_of(second) == list(range(300))


def test_of_two_runs_of_an_item_the_first_stored_success_counts():
    rig = Rig({"a": 1, "b": 1})
    job = rig.submit(count=2)
    rig.silent.add("a")
    rig.advance(5)
    rig.finish("b", which=0, ok=False)
    assert rig.running("b") == [(job, 0)]
    rig.finish("b")
    rig.finish("a")
    assert [source.place for source in rig.ask("results", job=job).sources] == [2]
    assert rig.status(job).by_member == {"b": 1}


def test_a_result_stored_after_the_final_record_is_ignored_by_every_leader():
    rig = Rig({"a": 1})
    job = rig.submit()
    rig.silent.add("a")
    rig.advance(5)
    rig.ask("cancel", job=job)
    rig.finish("a")
    assert items_of(rig.ask("results", job=job)) == []
    rig.elect()
    assert items_of(rig.ask("results", job=job)) == []
