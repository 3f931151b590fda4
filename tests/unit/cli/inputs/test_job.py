import shlex

import pytest

from meshd.cli.commands.submit import submit
from meshd.cli.inputs.job import document_from
from meshd.client.builder import JobBuilder
from meshd_protocol.errors import MeshdError
from meshd_protocol.job import KNOWN_FIELDS


@pytest.fixture(autouse=True)
def _in_a_folder_with_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines").write_text("a\n")


def document(arguments):
    options = submit.make_context("submit", shlex.split(arguments)).params
    del options["as_json"], options["dry_run"]
    fields = document_from(options)
    return fields | ({"inputs": list(fields["inputs"])} if "inputs" in fields else {})


def test_every_field_of_the_document_has_an_option():
    options = {parameter.name for parameter in submit.params}
    fields = {name.removeprefix("needs.") for name in KNOWN_FIELDS}
    assert fields - options == {
        "args",
        "inputs",
        "upload",
        "needs",
        "attached",
        "code",
        "cwd_optional",
        *("person", "send_each", "sent_from", "terminal", "hub_token", "model.key"),
        *("open", "pickled", "callable", "modules", "objects", "environment"),
    }


def test_options_become_a_valid_document(monkeypatch, tmp_path):
    monkeypatch.setenv("MINE", "x=y")
    job = JobBuilder(
        document(
            "--array 1-3 --env MINE --env A=b=c --cwd sub --cpus 0.5 --memory 1G --label room=2 --member a,b "
            """--member c --timeout 1m --max-failures 0 --no-overlap --setup '{"n": 1}' echo -n --count"""
        )
    ).document
    assert job.model_dump(exclude_defaults=True, exclude={"user", "umask"}) == {
        "command": ["echo", "-n", "--count"],
        "array": "1-3",
        "env": {"MINE": "x=y", "A": "b=c"},
        "cwd": str(tmp_path / "sub"),
        "needs": {"cpus": 0.5, "memory": 2**30, "labels": {"room": "2"}},
        "members": ["a", "b", "c"],
        "timeout": 60,
        "max_failures": 0,
        "no_overlap": True,
        "setup": {"n": 1},
    }


@pytest.mark.parametrize(
    ("arguments", "appended"),
    [
        ("--each-line lines wc", True),
        ("--each-line lines --no-append-input wc", False),
        ("--each-line lines --function a:b", None),
        ("--count 2 wc", None),
        ("--count 2 --append-input wc", True),
    ],
)
def test_only_lines_are_appended_unasked(arguments, appended):
    assert document(arguments).get("append_input") is appended


def test_a_misspelt_field_is_told_and_other_braces_are_not(tmp_path, capsys):
    (tmp_path / "grid").write_text("Rate,seed,index\n1,2,3\n4,5,6\n")
    inputs = document("--from-csv grid -- awk {print} {rate} {sede} {seed} {index}")["inputs"]
    assert [each["Rate"] for each in inputs] == ["1", "4"]
    assert capsys.readouterr().err.splitlines() == [
        "meshd: {index} is the item's index; rename the field 'index' to use that",
        "meshd: {rate} is no field of an input, so it is not filled; did you mean {Rate}?",
        "meshd: {sede} is no field of an input, so it is not filled; did you mean {seed}?",
    ]


def test_an_interpreters_path_is_the_callers_and_a_bare_name_is_the_members(tmp_path):
    assert document("--function a:b --python env/bin/python")["python"] == f"{tmp_path}/env/bin/python"
    assert document("--function a:b --python python3")["python"] == "python3"


def test_words_after_a_program_are_its_arguments():
    assert document("--program p -- -v") == {"program": "p", "args": ["-v"]}


def test_options_override_a_file_and_keep_the_rest_of_it(tmp_path):
    (tmp_path / "job.toml").write_text(
        'program = "p"\ncount = 9\nno_overlap = true\nneeds = {cpus = 2, gpus = 1}'
    )
    assert document("--file job.toml --each-line lines --cpus 4") == {
        "program": "p",
        "inputs": ["a"],
        "append_input": True,
        "no_overlap": True,
        "needs": {"cpus": 4, "gpus": 1},
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--count 2", "nothing to run"),
        ("--cpu-offload true", "--cpu-offload goes with --model"),
        ("-0 true", "-0 goes with --each-line"),
        ("--each-line lines --count 2 true", "--each-line and --count"),
        ("--file - --each-line -", "both read stdin"),
        ("--each-line absent true", "absent: No such file"),
    ],
)
def test_options_that_make_no_job_are_refused(arguments, cause):
    with pytest.raises(MeshdError, match=cause):
        document(arguments)


@pytest.mark.parametrize(
    ("arguments", "fields"),
    [
        (
            "--model /m/a.GGUF --context 64",
            {"model": {"engine": "llama.cpp", "path": "/m/a.GGUF", "context": 64}},
        ),
        (
            "--model /m/qwen -- --seed 1",
            {"model": {"engine": "vllm", "path": "/m/qwen"}, "args": ["--seed", "1"]},
        ),
        (
            """--model '{"engine": "vllm", "weight_bytes": 9}' --distributed""",
            {"model": {"engine": "vllm", "weight_bytes": 9, "distributed": True}},
        ),
        (
            "--after 1,2 --after 5 --after-any 3 --gang 2 --checkpoint x",
            {"after": [1, 2, 5], "after_any": [3], "gang": "2", "checkpoint": True, "command": ["x"]},
        ),
    ],
)
def test_model_and_pipeline_options_reach_their_fields(arguments, fields):
    assert document(arguments) == fields
