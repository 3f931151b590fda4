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
