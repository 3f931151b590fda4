import pytest

from meshd_protocol.subjects import Subjects, is_inbox


@pytest.mark.parametrize(
    ("name", "token"), [("ws-1_a", "ws-1_a"), ("a.b c", "a%2Eb%20c"), ("*>~", "%2A%3E%7E"), ("é", "%C3%A9")]
)
def test_any_member_name_is_one_subject_token(name, token):
    assert Subjects("lab").member("heartbeat", name) == f"lab.heartbeat.{token}"


@pytest.mark.parametrize(
    "subject", ["meshd.store.journal", "_INBOX.*", "_INBOX..a", "", "_INBOX." + "a" * 250]
)
def test_replies_go_only_to_inboxes(subject):
    assert is_inbox("_INBOX.abc.1")
    assert not is_inbox(subject)
