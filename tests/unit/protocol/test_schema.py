"""`meshd schema` describes what the leader really accepts and sends."""

import json
import re
from pathlib import Path

from meshd_protocol import api
from meshd_protocol.errors import ErrorCode
from meshd_protocol.schema import schema

SCHEMA = schema()
PAGE = (Path(__file__).parents[3] / "docs/protocol.md").read_text()


def test_every_verb_and_error_code_is_in_the_schema_and_on_the_protocol_page():
    assert SCHEMA["requests"].keys() == {f"api.{verb}" for verb in api.VERBS}
    assert SCHEMA["errors"].keys() == set(ErrorCode)
    assert [name for name in (*api.VERBS, *ErrorCode) if not re.search(rf"[`.]{name}`", PAGE)] == []
    assert [subject for subject in SCHEMA["messages"] if f"`meshd.{subject}`" not in PAGE] == []


def test_it_is_strict_json_and_every_reference_resolves():
    references = set(re.findall(r'"#/\$defs/([^"]+)"', json.dumps(SCHEMA, allow_nan=False)))
    assert references == SCHEMA["$defs"].keys()


def test_it_allows_units_and_refuses_unknown_fields_as_the_leader_does():
    job, heartbeat = SCHEMA["$defs"]["JobDocument"], SCHEMA["$defs"]["Heartbeat"]
    assert [each["type"] for each in job["properties"]["grace"]["anyOf"]] == ["number", "string"]
    assert (job["additionalProperties"], "additionalProperties" in heartbeat) == (False, False)
