"""The rules of `docs/architecture.md` that import-linter cannot hold."""

import ast
import re
from collections import Counter
from pathlib import Path

from meshd.leader.state.lease_states import LeaseState
from meshd.member.core.leases import LocalLeaseState

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "daemon/meshd"
PAGE = (ROOT / "docs/architecture.md").read_text()


def classes(path):
    return [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]


def test_every_path_on_the_page_exists():
    paths = re.findall(r"`(\w+/[\w/.]*)`", PAGE)
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / path).exists() and not (SOURCE / path).exists()] == []


def test_the_page_names_every_lease_state():
    assert [state for state in (*LeaseState, *LocalLeaseState) if state.name not in PAGE] == []


def test_a_public_class_name_is_defined_once():
    files = [*SOURCE.rglob("*.py"), *(ROOT / "protocol").rglob("*.py")]
    names = Counter(node.name for path in files for node in classes(path) if not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []


def owners_of_fields():
    """By field name, the tables that `entities.py` says write it."""
    owners, table = {}, None
    for line in (SOURCE / "leader/state/entities.py").read_text().splitlines():
        if line.startswith("class "):
            table = None
        elif found := re.match(r"    # Written by (\w+)\.", line):
            table = found[1]
        elif table and (found := re.match(r"    (\w+): ", line)):
            owners.setdefault(found[1], set()).add(table)
    return owners


def fields_written(path):
    """The attributes of other objects than `self` that a file assigns, deletes from or mutates."""
    mutators = {"add", "append", "clear", "discard", "extend", "pop", "remove", "setdefault", "update"}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in mutators:
            target = node.func.value
        elif isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            target = node.value if isinstance(node, ast.Subscript) else node
        else:
            continue
        if isinstance(target, ast.Attribute) and ast.unparse(target.value) != "self":
            yield target.attr, ast.unparse(target)


def test_only_its_table_writes_a_field_of_the_leaders_soft_state():
    owners, written, trespasses = owners_of_fields(), set(), []
    for layer in ("handlers", "scheduler", "workloads", "state", "runtime"):
        for path in (SOURCE / "leader" / layer).glob("*.py"):
            tables = {node.name for node in classes(path)}
            for field, text in fields_written(path):
                written.add(field)
                if field in owners and not owners[field] & tables:
                    trespasses.append(f"{path.name}: {text}")
    assert {"pending", "state", "heartbeat"} <= written & owners.keys()
    assert trespasses == []
