from meshd.client.failures import FailureSummary


def summary(*records):
    failures = FailureSummary()
    for index, record in enumerate(records):
        failures.add({"index": index, **record})
    return failures.lines()


def exited(code, stderr, **more):
    return {"exit_code": code, "error": f"exit code {code}", "stderr": stderr.encode(), **more}


def test_errors_that_differ_only_in_particulars_are_one_line_and_the_commonest_leads():
    assert summary(
        {"error": "KeyError: 'a'"},
        exited(1, "starting\ncat: alpha: No such file\n", input="alpha"),
        exited(1, "cat: beta: No such file\n", input={"name": "beta"}),
        exited(1, "cat: /data/x7: No such file\n"),
        {"error": "KeyError: 'b c'"},
    ) == ["3 items (1, 2, 3): exit code 1: cat: alpha: No such file", "2 items (0, 4): KeyError: 'a'"]


def test_another_exit_code_or_other_last_words_are_another_error():
    assert len(summary(exited(1, "disk full"), exited(2, "disk full"), exited(1, "no licence"))) == 3


def test_the_summary_stays_short_and_counts_every_failure():
    unlike = ({"error": "".join(chr(97 + int(digit)) for digit in str(n))} for n in range(3000))
    lines = summary(*[{"error": "timed out"}] * 9, *unlike)
    assert lines[0] == "9 items (0, 1, 2, 3, 4, ...): timed out"
    assert lines[5:] == ["2,996 items with other errors"]
