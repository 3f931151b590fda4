"""Generated commands and functions give the same outputs, files and values directly and through meshd.

Directly means under xargs, or in a fresh process for each input. `MESHD_TEST_SEEDS` sets how many are made.
"""

import os
import pickle
import random
import subprocess
import sys
import textwrap

import pytest

from meshd_protocol.results import with_text
from tests.fleet.files.trees import contents, plant

pytestmark = pytest.mark.thorough

SEEDS = range(int(os.environ.get("MESHD_TEST_SEEDS", 12)))
WORDS = ["plain", "two  words", "it's", '"q"', "$(echo no)", "{}", "{index}", "a\\b", "-n", "é", "*", "a.b"]
SHELL_STEPS = [
    'printf "%s\\n" "$1"',
    'printf "%s" "$1" >&2',
    "printf '\\377\\0\\r\\n'",
    "cat",
    "umask",
    'printenv SEED; export SEED="$1"',
    'printf "%s" "$1" >> "./$1.log"',
    'mkdir -p "./$1.d" && cd "./$1.d" && touch made',
    'seq 3000 > >(sleep 0.02; gzip -n > "./$1.gz")',
    '(sleep 0.02; echo late > "./$1.late") >&- 2>&- &',
    "[ ${#1} != 7 ] || seq 200000",
    "[ ${#1} != 4 ] || exit 3",
    "yes | head -n 2",
]
# These end a script, since nothing could say what order they would print in.
LAST_SHELL_STEPS = ["", "(sleep 0.02; echo later) &", "exec >&- 2>&-; sleep 0.02"]
# `cat` waits for a leftover that has closed its output, as it still has descriptor 3.
UNDER_XARGS = "set -o pipefail; exec 4>&1; xargs -0 -n1 bash script 3>&1 >&4 | cat"

PYTHON_STEPS = [
    "seen.append(os.path.relpath(os.getcwd(), HOME))",
    "seen.append([os.getenv('SEED'), os.getenv('SET_UP')])",
    "seen.append([sys.stdout.closed, sys.stdout is sys.__stdout__, sys.stdin.read()])",
    "seen.append(os.umask(n))",
    "seen.append(row['list'].copy()); row['list'].append(n)",
    "row['n'] *= 10; seen.append(row['n'])",
    "buffer[:] = [n] * n; seen.append(buffer)",
    "table.clear(); table[str(n)] = bytearray(n); seen.append((table,))",
    "os.makedirs(f'in {n}', exist_ok=True); os.chdir(f'in {n}')",
    "os.environ['SEED'] = str(n)",
    "del os.environ['SET_UP']",
    "n % 2 and sys.stdout.close()",
    "sys.stdout = io.StringIO()",
    "with open(f'{n}.txt', 'w') as file: file.write(repr(seen))",
    "kept.append(open(f'{n}.kept', 'w')); kept[-1].write('never closed')",
    "if n == 3: raise ValueError(row)",
    "if n == 5: sys.exit(4)",
]
MODULE = """
import io, os, sys
HOME, buffer, table, kept = os.getcwd(), [], {{}}, []
def setup(value="default"):
    os.environ["SET_UP"] = value
def call(row):
    if row is None:
        return None
    n, seen = row["n"], []
{steps}
    return seen
def batched(rows):
    return map(call, rows)
"""
# What a call does to its process rightly reaches the inputs that share that call.
NOT_IN_A_BATCH = ("umask", "chdir", "environ", "stdout.close()", "StringIO")
FRESH = """
import ast, os, pickle, sys, work
work.setup()
try:
    outcome = True, work.call(ast.literal_eval(sys.argv[1]))
except BaseException as error:
    outcome = False, f"{type(error).__name__}: {error}"
os.write(2, pickle.dumps(outcome))
"""
ENV = {"SEED": "7", "PYTHONDONTWRITEBYTECODE": "1"}


def files_in(folder, but):
    return {name: data for name, data in contents(folder).items() if name != but} if folder.exists() else {}


def directly(argv, folder, stdin=b""):
    return subprocess.run(
        argv, cwd=folder, env=os.environ | ENV, input=stdin, capture_output=True, umask=0o027
    )


def through_meshd(client, folder, sent, **fields):
    """The records. Items run in `folder`, or if its file is `sent`, leave their files in `back/`."""
    os.chdir(folder)
    job = client.submit(send=[sent] if sent else None, env=ENV, umask=0o027, attempts=1, **fields)
    records = list(job.results())
    for failed in (False, True) if sent else ():
        job.fetch(folder.parent / "back", failed=failed)
    return records


@pytest.mark.parametrize("seed", SEEDS)
def test_commands(client, tmp_path, seed):
    chance = random.Random(seed)
    steps = [*chance.sample(SHELL_STEPS, chance.randint(3, 8)), chance.choice(LAST_SHELL_STEPS)]
    script = {"script": "\n".join(steps).encode()}
    inputs = [f"{chance.choice(WORDS)}{n}" for n in range(chance.choice([1, 5, 25]))]
    sent = chance.random() < 0.5

    expected, folders = [], [plant(tmp_path / f"direct{n * sent}", script) for n in range(len(inputs))]
    for word, folder in zip(inputs, folders, strict=True):
        ran = directly(["bash", "-c", UNDER_XARGS], folder, word.encode())
        expected.append(with_text({"ok": ran.returncode == 0, "stdout": ran.stdout, "stderr": ran.stderr}))

    fields = {"command": ["bash", "script", "{}"], "inputs": inputs, "max_parallel": chance.choice([1, None])}
    records = through_meshd(client, plant(tmp_path / "meshd", script), sent and "script", **fields)

    for record, wanted in zip(records, expected, strict=True):
        assert {name: record.get(name) for name in wanted} == wanted, steps
    for n, folder in enumerate(folders if sent else folders[:1]):
        found = tmp_path / (f"back/{n}" if sent else "meshd")
        assert files_in(found, "script") == files_in(folder, "script"), steps


@pytest.mark.parametrize("seed", SEEDS)
def test_functions(client, tmp_path, seed):
    chance = random.Random(seed)
    batch, sent = chance.choice([None, None, 1, 4, 64]), chance.random() < 0.4
    fitting = [each for each in PYTHON_STEPS if (batch or 1) == 1 or not any(map(each.count, NOT_IN_A_BATCH))]
    steps = chance.sample(fitting, chance.randint(4, 9))
    module = {"work.py": MODULE.format(steps=textwrap.indent("\n".join(steps), "    ")).encode()}
    rows = [{"n": n, "list": [n]} for n in chance.sample(range(1, 8), 7)]
    # Trivial calls around the others make leases of thousands.
    inputs = [None] * chance.choice([0, 50, 20_000]) + rows + [None] * chance.choice([0, 5000])

    expected, folders = {None: (True, None)}, {}
    for row in rows:
        folder = folders[row["n"]] = plant(tmp_path / f"direct{row['n'] * sent}", module)
        ran = directly([sys.executable, "-c", FRESH, repr(row)], folder)
        expected[row["n"]] = pickle.loads(ran.stderr)

    fields = {"function": "work:batched" if batch else "work:call", "batch": batch, "inputs": inputs}
    folder = plant(tmp_path / "meshd", module)
    records = through_meshd(
        client, folder, sent and "work.py", max_parallel=chance.choice([1, None]), **fields
    )

    outcomes = [(each["ok"], each["value"] if each["ok"] else each["error"]) for each in records]
    assert outcomes == [expected[row and row["n"]] for row in inputs], steps
    assert [each["input"] for each in records] == inputs
    wanted = {n: files_in(each, "work.py") for n, each in folders.items()}
    if not sent:
        assert files_in(folder, "work.py") == wanted[1], steps
    elif (batch or 1) == 1:
        found = {row["n"]: files_in(tmp_path / f"back/{inputs.index(row)}", None) for row in rows}
        assert found == wanted, steps
    else:
        # The files of one call go to one of its items.
        found = {name.partition("/")[2]: data for name, data in files_in(tmp_path / "back", None).items()}
        assert found == {name: data for each in wanted.values() for name, data in each.items()}, steps
