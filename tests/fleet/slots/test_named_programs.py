import pytest

from meshd import Client


@pytest.mark.parametrize("program", ["script", "module"])
def test_a_sent_file_cannot_replace_a_named_programs_own(solo, tmp_path, monkeypatch, program):
    (solo.folder / "mine.py").write_text("print('own', open('data').read())")
    (tmp_path / "mine.py").write_text("print('sent')")
    (tmp_path / "data").write_text("with sent data")
    monkeypatch.chdir(tmp_path)
    with Client(solo.url) as client:
        job = client.submit(program=program, send=["mine.py", "data"])
    assert solo.records(job.id)[0]["stdout"] == "own with sent data\n"


def test_without_ad_hoc_work_a_named_program_runs_among_sent_files_only_if_its_member_says_so(fleet):
    reading = {"command": ["sh", "-c", 'cat Makefile; cat "$MESHD_SCRATCH/Makefile"']}
    fleet.start("a", allow_adhoc=False, programs={"closed": reading, "open": reading | {"in_scratch": True}})
    (fleet.folder / "Makefile").write_text("own\n")
    (elsewhere := fleet.folder / "elsewhere").mkdir()
    (elsewhere / "Makefile").write_text("sent\n")
    run = ("run", "--send", "Makefile", "--program")
    outputs = [fleet.cli(*run, program, cwd=elsewhere).text.split() for program in ("closed", "open")]
    assert outputs == [["own", "sent"], ["sent", "sent"]]
