"""The manual's two recipes for Snakemake, as they are printed."""

import os
import subprocess

import pytest

from tests.fleet.files.trees import contents, plant
from tests.fleet.test_docs import ROOT, blocks

PAGE = ROOT / "docs/pipelines.md"
DATA = {"data/s1.txt": b"b a b", "data/s2.txt": b"a", "data/s3.txt": b"c c"}
COUNTS = {"s1.txt": b"3\n", "s2.txt": b"1\n", "s3.txt": b"2\n"}
ORDINARY = b"""
rule total:
    input: expand("counts/{sample}.txt", sample=["s1", "s2", "s3"])
    output: "total"
    shell: "cat {input} > {output}; echo $MESHD_MEMBER $OMP_NUM_THREADS >> {output}"

rule count:
    input: "data/{sample}.txt"
    output: "counts/{sample}.txt"
    threads: 2
    shell: "wc -w < {input} > {output}"
"""


@pytest.fixture
def snakemake(make_fleet, tmp_path):
    def run(snakefile, line):
        fleet = make_fleet()
        fleet.start("a", cpus=4)
        env = {"PATH": f"{ROOT}/.venv/suites/caller/bin{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": None}
        plant(tmp_path, DATA | {"Snakefile": snakefile})
        child = fleet.spawn("bash", "-c", line, env=env, cwd=tmp_path, stderr=subprocess.PIPE)
        said = child.communicate()[1].decode()
        assert child.returncode == 0, said
        assert contents(tmp_path / "counts") == COUNTS
        return [(each["name"], each["state"]) for each in fleet.api("jobs")["jobs"]]

    return run


def test_an_ordinary_workflow_runs_where_the_folder_is_shared(snakemake, tmp_path):
    ((_, recipe),) = blocks(PAGE, "bash")
    assert snakemake(ORDINARY, recipe.partition("\n")[2]) == [("count", "done")] * 3 + [("total", "done")]
    assert (tmp_path / "total").read_text() == "3\n1\n2\na 1\n"


def test_a_rule_sends_its_inputs_and_fetches_its_outputs(snakemake):
    ((_, snakefile),) = blocks(PAGE, "snakemake")
    assert snakemake(snakefile.encode(), "snakemake --cores 50") == [(None, "done")] * 3
