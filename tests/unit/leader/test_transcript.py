"""Pages of logs: every byte once, from a live run through to its stored batch."""

from hypothesis import given
from hypothesis import strategies as st

from meshd.leader.events import RunsPlan
from meshd.leader.runtime.transcript import Cursor, Transcript, cursor_of
from meshd_protocol.api import LogsRequest
from meshd_protocol.job import parse_job
from meshd_protocol.journal import Admitted
from meshd_protocol.messages import LiveRun, Output
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, ResultBatch
from tests.unit.protocol.seeded import seeded

PLAN = RunsPlan(
    admitted=Admitted(job=1, token="t", submitted_at=0, total=2),
    document=parse_job({"program": "p", "array": "5-6"}),
    total=2,
    item=None,
    appended=None,
    first_seq=0,
    last_seq=0,
    holders=["a"],
    leases=frozenset({"l"}),
    final=False,
)
BATCH = ResultBatch(job=1, token="t", lease="l", member="a", attempt=1, items=Ranges.span(0, 2), seconds=0)


class Reader:
    def __init__(self, room):
        self.entries, self.cursor, self._room = [], Cursor(token="t"), room

    def read(self, *, live=None, body=None):
        transcript = Transcript(PLAN, LogsRequest(job=1), self.cursor, self._room)
        if body is None or transcript.seq or transcript.stored(1, BATCH, body, {}):
            transcript.caught_up()
        if live:
            transcript.live("a", LiveRun(lease="l", item=0, attempt=1, stdout=live))
        page = transcript.page()
        self.entries += page.entries
        self.cursor = cursor_of(page.cursor, PLAN)
        return page.more

    def text(self, index, stream="stdout"):
        return "".join(getattr(each, stream).decode() for each in self.entries if each.index == index)


@seeded
@given(
    st.text(max_size=40), st.text(max_size=40), st.lists(st.integers(0, 160), max_size=4), st.integers(4, 900)
)
def test_each_character_comes_once_and_whole_however_the_pages_fall(first, second, seen, room):
    reader, data = Reader(room), first.encode()
    for end in sorted(seen):
        reader.read(live=Output(data=data[:end], end=len(data[:end])))
    body = Body(
        details={0: {"stdout": data, "stderr": data}, 1: {"log_stdout": second.encode(), "error": "e"}}
    )
    while reader.read(body=body):
        pass

    assert (reader.text(5), reader.text(5, "stderr"), reader.text(6)) == (first, first, second)
    assert [(each.index, each.error) for each in reader.entries if each.error] == [(6, "e")]
    assert reader.cursor.offsets == []


def test_a_reader_that_is_outrun_is_told_what_it_missed_and_stops_chasing():
    reader = Reader(1000)
    assert reader.read(live=Output(data=b"ab", end=50))
    assert not reader.read(live=Output(at=100, data=b"yz", end=150))
    assert [(each.stdout, each.skipped) for each in reader.entries] == [(b"ab", 0), (b"yz", 98)]


def test_only_the_last_entry_of_a_run_that_lost_its_end_says_so():
    reader = Reader(2)
    capped = {"stdout": b"abcd", "truncated": True}
    tail = {"stdout": b"z", "truncated": True, "skipped": {"stdout": 9}}
    while reader.read(body=Body(details={0: capped, 1: tail})):
        pass
    assert [(each.stdout, each.skipped, each.truncated) for each in reader.entries] == [
        (b"ab", 0, False),
        (b"cd", 0, True),
        (b"z", 9, False),
    ]
