"""The example client, with the official NATS library for Node."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.fleet.harness import PATIENCE

EXAMPLE = Path(__file__).parents[3] / "examples/node"


@pytest.mark.skipif(not shutil.which("npm"), reason="scripts/setup.sh installs the example only with npm")
def test_the_node_example_uploads_submits_waits_and_pages(team, tmp_path):
    # The script and the lines each take several messages, and one record is too large for any.
    script, lines = tmp_path / "script", tmp_path / "lines"
    script.write_text('#!/bin/sh\n[ "$1" = big ] && exec seq 200000\necho "$1"\nexit\n' + "#" * 600_000)
    words = [f"{n} é{'x' * 30_000}" for n in range(30)]
    lines.write_text("\n".join([*words, "big"]))

    node = team.spawn(
        "node", EXAMPLE / "run.js", script, lines, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    stdout, stderr = node.communicate(timeout=PATIENCE)

    assert (node.returncode, stderr.decode()) == (0, f"job {team.only_job()} is done: 31 of 31 succeeded\n")
    assert stdout.decode().splitlines() == [*words, *map(str, range(1, 200_001))]
