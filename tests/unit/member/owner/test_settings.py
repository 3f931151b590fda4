import pytest

from meshd.config.owner import DAY, OwnerSettings, parse_hours
from meshd_protocol.errors import MeshdError
from meshd_protocol.models import validate

GIB = 1 << 30


def test_a_setting_overrides_its_preset_and_leaves_the_rest():
    settings = validate(OwnerSettings, {"policy": "server", "others_cpu": 0.5})
    assert (settings.others_cpu, settings.idle_after, settings.run_on_battery) == (0.5, 0, True)


def test_the_memory_floor_grows_with_the_machine_up_to_a_cap():
    assert [OwnerSettings().memory_floor(size * GIB) for size in (10, 1000)] == [GIB, 2 * GIB]
    assert [OwnerSettings(policy="server").memory_floor(size * GIB) for size in (10, 1000)] == [GIB // 2, GIB]


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"other_cpu": 0.5}, "did you mean 'others_cpu'"),
        ({"others_cpu": 25}, "others_cpu: should be less than or equal to 1"),
        ({"on_busy": "kill"}, "'share', 'freeze' or 'evict'"),
        ({"freeze_limit": "soon"}, "not a duration"),
        *(({"hours": [bad]}, "is not like") for bad in ("", "9-5", "Mon-", "25:00-26:00", "Mo 09:00-17:00")),
    ],
)
def test_a_mistake_is_named(table, said):
    with pytest.raises(MeshdError, match=said):
        validate(OwnerSettings, table)


@pytest.mark.parametrize(
    ("entry", "allowed"),
    [
        ("Tue 9:00-11:00", {(1, 9), (1, 10)}),
        ("sun 23:00-01:00", {(6, 23), (0, 0)}),
        ("Sat-Mon 23:00-24:00", {(5, 23), (6, 23), (0, 23)}),
        ("Mon, Wed-Thu  00:00-01:00", {(0, 0), (2, 0), (3, 0)}),
        ("Sat,Sun", {(day, hour) for day in (5, 6) for hour in range(24)}),
        ("12:00-13:00", {(day, 12) for day in range(7)}),
    ],
)
def test_hours_cover_what_they_say(entry, allowed):
    spans = parse_hours([entry])
    open_minutes = [minute for minute in range(7 * DAY) if any(span.holds(minute) for span in spans)]
    assert {divmod(minute // 60, 24) for minute in open_minutes} == allowed
    assert len(open_minutes) == 60 * len(allowed)
