"""The accounts in a server's configuration: one for the daemons, and one for each person.

Subject permissions cannot confine a person, who chooses the subject that the server or the leader replies on.
In an account of their own, replies land there, and they hear nobody else. The account's imports also put
their name into the subject of all that they send, which is how the leader knows who is calling.
"""

import hashlib
import json
import re

from meshd_protocol.messages import Logins
from meshd_protocol.people import SHARED
from meshd_protocol.subjects import Subjects

MEMBERS = "MEMBERS"
_SHARED_ACCOUNT = "SUBMITTERS"


def render(subjects: Subjects, user: str, password: str, shared: str | None, *, clustered: bool) -> str:
    """The `accounts` block, with the daemons' login and, if its password is given, the shared one."""
    block = _account(_SHARED_ACCOUNT, SHARED, shared, subjects, clustered) if shared else ""
    return f"""\
accounts {{
  # The daemons. They trust each other, and own the streams. meshd adds an account for each person.
  {MEMBERS} {{
    jetstream: enabled
    users: [{{ user: {user}, password: "{password}" }}]
{_exports(subjects)}
  }}
{block}}}
"""


def is_clustered(configuration: str) -> bool:
    return bool(re.search(r"(?m)^\s*cluster\b", configuration))


def members_login(configuration: str) -> tuple[str, str] | None:
    """The daemons' user and password. None if the accounts are not laid out as `render` does it."""
    block = _find_block(MEMBERS, configuration)
    login = block and re.search(r'user: (\w+), password: "(\w+)"', block[0])
    return (login[1], login[2]) if block and login and _list_named("exports").search(block[0]) else None


def has_shared_login(configuration: str) -> bool:
    return _find_block(_SHARED_ACCOUNT, configuration) is not None


def with_people(configuration: str, logins: Logins, subjects: Subjects) -> str:
    """Adds the people's accounts. The exports, and the shared login's rights, are written anew."""
    clustered = is_clustered(configuration)
    if shared := _find_block(_SHARED_ACCOUNT, configuration):
        kept = _list_named("imports").sub(_imports(SHARED, subjects, clustered), shared[0])
        kept = re.sub(r"(?m)^      permissions \{ publish: \[.*\] \}$", _permissions(subjects), kept)
        configuration = configuration.replace(shared[0], kept if logins.shared else "")
    members = _find_block(MEMBERS, configuration)
    assert members is not None
    people = (
        _account(
            f"PERSON_{hashlib.sha256(name.encode()).hexdigest()[:16]}", name, password, subjects, clustered
        )
        for name, password in logins.passwords.items()
    )
    exporting = _list_named("exports").sub(_exports(subjects), members[0])
    return configuration.replace(members[0], exporting + "".join(people))


def _find_block(account: str, configuration: str) -> re.Match[str] | None:
    return re.search(rf"(?ms)^  {account} \{{$.*?^  \}}\n", configuration)


def _list_named(key: str) -> re.Pattern[str]:
    return re.compile(rf"(?ms)^    {key}: \[$.*?^    \]$")


def _exports(subjects: Subjects) -> str:
    return f"""\
    exports: [
      {{ service: "{subjects.fleet}.from.>" }}
      {{ stream: "{subjects.fleet}.to.>" }}
    ]"""


def _account(account: str, person: str, password: str, subjects: Subjects, clustered: bool) -> str:
    user = SHARED if account == _SHARED_ACCOUNT else json.dumps(person, ensure_ascii=False)
    return f"""\
  {account} {{
    users: [{{
      user: {user}, password: "{password}"
{_permissions(subjects)}
    }}]
{_imports(person, subjects, clustered)}
  }}
"""


def _permissions(subjects: Subjects) -> str:
    allowed = [subjects.api("*"), subjects.submit, subjects.every_member("tunnel"), "_INBOX.>"]
    return f"      permissions {{ publish: {json.dumps(allowed)} }}"


def _imports(person: str, subjects: Subjects, clustered: bool) -> str:
    sent, heard = subjects.sent_by(person), subjects.sent_to(person)
    tunnels = subjects.every_member("tunnel")
    # One bad header can disable a replicated stream, so there submissions go through the leader.
    submit = sent.api("submit") if clustered else sent.submit
    return f"""\
    imports: [
      {{ service: {{ account: {MEMBERS}, subject: "{sent.api("*")}" }}, to: "{subjects.api("*")}" }}
      {{ service: {{ account: {MEMBERS}, subject: "{submit}" }}, to: "{subjects.submit}" }}
      {{ service: {{ account: {MEMBERS}, subject: "{sent.every_member("tunnel")}" }}, to: "{tunnels}" }}
      {{ stream: {{ account: {MEMBERS}, subject: "{heard.events("*")}" }}, to: "{subjects.events("*")}" }}
    ]"""
