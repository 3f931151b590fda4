"""The public names. Once released, none may go."""

import re
from pathlib import Path

import pytest

import meshd

MANUAL = (Path(__file__).parents[3] / "docs/python.md").read_text()
CLIENT = {"local", "close", "submit", "map", "job", "jobs", "members", "cordon", "uncordon", "drain"}
CLIENT |= {"current_jobs", "events", "store_use", "size_model", "put", "find_job", "services"}
CLIENT |= {"whoami", "token", "users", "add_user", "set_user", "remove_user"}
CLIENT |= {"invite", "revoke_member", "forget_member", "usage"}
BLOCKING = CLIENT | {"executor", "joblib_backend"}
JOB = {"reason", "status", "wait", "cancel", "forget", "explain", "item", "retry", "endpoints", "logs"}
JOB |= {
    "results",
    "fetch",
    "pages",
    "output",
    "record_json",
    "fetch_page",
    "log_pages",
    "append",
    "close",
    "service",
}
JOB |= {"hold", "release", "update", "terminal", "input_pages", "live_logs"}
JOB |= {"items", "item_page", "timeline", "log_page", "archive"}


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (meshd.Client, BLOCKING),
        (meshd.AsyncClient, CLIENT | {"tunnel"}),
        (meshd.Job, JOB),
        (meshd.AsyncJob, JOB),
    ],
)
def test_a_class_has_just_the_methods_that_the_manual_names(kind, names):
    assert {name for name in dir(kind) if not name.startswith("_")} == names
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", MANUAL)] == []


@pytest.mark.parametrize("name", meshd.__all__)
def test_every_exported_class_loads_and_is_in_the_manual(name):
    assert getattr(meshd, name).__name__ == name
    assert re.search(rf"\b{name}\b", MANUAL)
