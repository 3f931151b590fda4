"""The accounts in a server's configuration: one for the daemons, and one for each person.

Subject permissions cannot confine a person, who chooses the subject that the server or the leader replies on.
In an account of their own, replies land there, and they hear nobody else. The account's imports also put
their name into the subject of all that they send, which is how the leader knows who is calling. An invited
machine is such a caller too. Members are users of the daemons' account, each held to its own name.
"""

import hashlib
import json
import re

from meshd_protocol.hosts import endpoint
from meshd_protocol.membership import INVITATION_PREFIX, member_user
from meshd_protocol.messages import FromMember, Logins
from meshd_protocol.people import SHARED
from meshd_protocol.subjects import Subjects

MEMBERS = "MEMBERS"
# It logs in by itself, so that no revocation cuts it off.
SUPERVISOR = "bus:supervisor"
# The supervisor again, in an account like a person's.
CHECKER = "bus:checker"
# NATS's own defaults for clients and for routes, 4222 and 6222, are this far apart.
ROUTE_OFFSET = 2000
_SHARED_ACCOUNT = "SUBMITTERS"
_MEMBERS_LOGIN = re.compile(r'\{ user: (\w+), password: "(\w+)" \}')
# After the fleet's name, all that a daemon publishes but its own reports.
_DAEMON_SUBJECTS = (
    *("api.*", "submit", "leader", "growth", "logins.*", "store.>", "from.>", "to.>", "events.*", "picks.*"),
    *("echo.*", "lease.*", "size.*", "enter.*", "tail.*", "terminal.*", "tunnel.*"),
)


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


def server_urls(configuration: str) -> list[str]:
    """Where clients reach each of several servers, going by the routes that `meshd init` writes."""
    routes = re.search(r"(?m)^  routes: (.*)$", configuration)
    found = re.findall(r'"nats://\[?([^"\]]+)\]?:(\d+)"', routes[1]) if routes else []
    return [f"tls://{endpoint(host, int(port) - ROUTE_OFFSET)}" for host, port in found]


def members_login(configuration: str) -> tuple[str, str] | None:
    """The daemons' user and password. None if the accounts are not laid out as `render` does it."""
    block = _find_block(MEMBERS, configuration)
    login = block and _MEMBERS_LOGIN.search(block[0])
    return (login[1], login[2]) if block and login and _list_named("exports").search(block[0]) else None


def has_shared_login(configuration: str) -> bool:
    return _find_block(_SHARED_ACCOUNT, configuration) is not None


def with_logins(configuration: str, logins: Logins, subjects: Subjects, supervisor: str) -> str:
    """Adds the logins, and the `supervisor`'s password. Exports and shared rights are written anew."""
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
    users = [f'{{ user: "{SUPERVISOR}", password: "{supervisor}" }}']
    users += (_member(name, hashed, subjects) for name, hashed in logins.members.items())
    daemons = _MEMBERS_LOGIN.sub(
        lambda shared: "\n      ".join([shared[0], *users] if logins.shared_by_members else users),
        exporting,
        1,
    )
    invited = (_invitation(name, hashed, subjects) for name, hashed in logins.invitations.items())
    checker = _checker(supervisor, subjects)
    return configuration.replace(members[0], "".join((daemons, checker, *people, *invited)))


def _checker(password: str, subjects: Subjects) -> str:
    asked, sent = subjects.api("bus"), subjects.sent_by(CHECKER).api("bus")
    return f"""\
  CHECKER {{
    users: [{{ user: "{CHECKER}", password: "{password}" }}]
    imports: [{{ service: {{ account: {MEMBERS}, subject: "{sent}" }}, to: "{asked}" }}]
  }}
"""


def _member(name: str, hashed: str, subjects: Subjects) -> str:
    allowed = ["$JS.>", "_INBOX.>", "_R_.>", *(f"{subjects.fleet}.{each}" for each in _DAEMON_SUBJECTS)]
    allowed += (subjects.member(report.topic, name) for report in FromMember.__subclasses__())
    rights = f"permissions {{ publish: {json.dumps(allowed)} }}"
    return f'{{ user: "{member_user(name)}", password: "{hashed}", {rights} }}'


def _invitation(name: str, hashed: str, subjects: Subjects) -> str:
    user, join = INVITATION_PREFIX + name, subjects.api("join")
    sent = subjects.sent_by(user).api("join")
    return f"""\
  INVITATION_{name} {{
    users: [{{ user: "{user}", password: "{hashed}", permissions {{ publish: ["{join}", "_INBOX.>"] }} }}]
    imports: [{{ service: {{ account: {MEMBERS}, subject: "{sent}" }}, to: "{join}" }}]
  }}
"""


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
