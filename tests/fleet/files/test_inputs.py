import json

NAMES = ["two  spaces ", "it's", '"quoted"', "$(touch run)", "{}", "{index}", "-n", "é"]


def test_a_list_as_people_save_it_gives_each_line_as_one_literal_argument(lab, tmp_path):
    (tmp_path / "list").write_bytes("\r\n\r\n".join(NAMES).encode("utf-8-sig"))
    ran = lab.cli("run", "--each-line", "list", "--", "printf", "<%s>", cwd=tmp_path)
    assert ran.text == "".join(f"<{name}>" for name in NAMES)
    assert not (tmp_path / "run").exists()


def test_a_fault_late_in_a_long_file_submits_nothing(lab):
    lines = "".join(json.dumps({"text": "x" * 500, "n": number}) + "\n" for number in range(5000))
    ran = lab.cli("submit", "--from-json", "-", "--", "true", stdin=lines.encode() + b"{oops}", code=2)
    assert "line 5001" in ran.stderr
    assert not lab.api("jobs")["jobs"]


def test_a_file_with_no_rows_is_an_empty_job(lab):
    lab.cli("run", "--from-csv", "-", "--", "false", stdin=b"name,rate\r\n")
    status = lab.status(lab.only_job())
    assert (status["state"], status["total"]) == ("done", 0)
