import pytest

from meshd.base.effects import Log
from meshd.config.fleet import Timings
from meshd.leader.log.writer import Append, Inspect, JournalTail, JournalWriter, StepDown
from meshd_protocol import codec, limits
from meshd_protocol.journal import Admitted, Entry, Forgotten, Record
from meshd_protocol.messages import Epoch

TAIL = JournalTail(5, "e-5")
NEWS = Log("info", "follows from the record")


def record(job):
    return Record(at=0, clock=0, change=Forgotten(job=job))


def jobs_in(append):
    return [each.change.job for each in codec.decode(Entry, append.data).records]


@pytest.fixture
def writer():
    return JournalWriter(Epoch(number=1, token="e"), TAIL, Timings(), now=0)


@pytest.fixture
def flight(writer):
    """An append that has no answer yet, with an effect waiting for it."""
    writer.append(record(1))
    writer.hold(NEWS)
    (append,) = writer.effects(0)
    return append


def test_an_effect_leaves_only_after_its_record_is_stored(writer, flight):
    assert (flight.after, jobs_in(flight), writer.effects(0)) == (5, [1], [])
    writer.appended(True, 0)
    assert writer.effects(0) == [NEWS]


def test_records_made_during_an_append_go_together_in_the_next(writer, flight):
    writer.append(record(2))
    writer.append(record(3))
    assert writer.effects(0) == []
    writer.appended(True, 0)
    _, second = writer.effects(0)
    assert (second.after, jobs_in(second)) == (flight.after + 1, [2, 3])


def test_an_entry_always_fits_a_message(writer):
    for job in range(5):
        change = Admitted(job=job, token="t", submitted_at=0, spec=bytes(limits.SPEC_BYTES))
        writer.append(Record(at=0, clock=0, change=change))
    written = []
    while effects := writer.effects(0):
        assert len(effects[0].data) < limits.MESSAGE_BYTES
        written += jobs_in(effects[0])
        writer.appended(True, 0)
    assert written == list(range(5))


@pytest.mark.parametrize("found", ["ours", "nothing new", "a rival's", "a wiped store"])
def test_an_unknown_outcome_is_settled_by_reading_the_journal(writer, flight, found):
    writer.appended(False, 0)
    assert writer.effects(0) == [Inspect()]
    tails = {
        "ours": JournalTail(6, flight.id),
        "nothing new": TAIL,
        "a rival's": JournalTail(6, "r-6"),
        "a wiped store": JournalTail(0, ""),
    }
    writer.inspected(tails[found], 0)
    (effect,) = writer.effects(0.5)
    if expected := {"ours": NEWS, "nothing new": flight}.get(found):
        assert effect == expected
    else:
        assert isinstance(effect, StepDown)


@pytest.mark.usefixtures("flight")
def test_it_outlasts_a_jetstream_election_and_then_steps_down(writer):
    writer.appended(False, 0)
    writer.effects(0)
    writer.inspected(None, 9)
    assert writer.effects(9.5) == [Inspect()]
    assert writer.wake_at == 10
    assert writer.effects(10) == [StepDown("the journal has been out of reach for 10 s")]


def test_after_a_long_pause_it_looks_before_it_appends(writer):
    writer.append(record(1))
    assert writer.effects(60) == [Inspect()]
    writer.inspected(TAIL, 60)
    assert [type(effect) for effect in writer.effects(60)] == [Append]


def test_a_confirmation_needs_a_read_that_began_after_it(writer):
    assert writer.effects(writer.wake_at) == [Inspect()]
    writer.confirm()
    writer.hold(NEWS)
    writer.inspected(TAIL, 1)
    assert writer.effects(1) == [Inspect()]
    writer.inspected(TAIL, 1)
    assert writer.effects(1) == [NEWS]
