"""The link to the bus, against a real server."""

import asyncio

import pytest

from meshd.bus.link import Link
from meshd.config.bus import BusSettings
from meshd_protocol.errors import MeshdError


def heard_after(fleet, action):
    """What subscribers to `a` and `b` hear of `action(link)`."""
    heard = []

    async def run():
        link = Link(BusSettings(servers=[fleet.url]))
        await link.open()
        for subject in ("a", "b"):
            link.subscribe(subject, heard.append)
        try:
            action(link)
        finally:
            await link.close()

    asyncio.run(run())
    return heard


def test_messages_come_in_order_across_subjects_even_after_a_handler_raises(fleet):
    def action(link):
        link.subscribe("a", lambda _: 1 / 0)
        for number in range(100):
            link.publish("ab"[number % 2], b"%d" % number)

    assert [int(each.data) for each in heard_after(fleet, action)] == list(range(100))


def test_text_in_a_subject_or_a_header_cannot_become_another_command(fleet):
    def action(link):
        with pytest.raises(MeshdError, match="holds a blank"):
            link.publish("a 0\r\n\r\nPUB b", b"")
        link.publish("a", b"data", headers={"Id": "x\r\nOther: y"})

    (message,) = heard_after(fleet, action)
    assert (message.subject, message.data, message.headers) == ("a", b"data", {"Id": "x  Other: y"})


def test_listeners_to_one_subject_come_and_go_without_disturbing_each_other(fleet):
    stayed, left = [], []

    def action(link):
        link.subscribe("a", stayed.append)
        link.subscribe("a", left.append)()
        link.subscribe("c", left.append)()
        link.subscribe("c", stayed.append)
        link.publish("a", b"1")
        link.publish("c", b"2")

    assert [each.data for each in heard_after(fleet, action)] == [b"1"]
    assert ([each.data for each in stayed], left) == ([b"1", b"2"], [])
