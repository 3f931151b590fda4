import io

from meshd.cli.render.logs import LogPrinter
from meshd_protocol.answers import LogEntry


def printed(*entries, items):
    printer = LogPrinter(stream := io.BytesIO(), items=items)
    for fields in entries:
        printer.print(LogEntry(**{"index": 0, "attempt": 1, "member": "m"} | fields))
    return stream.getvalue()


def test_one_items_bytes_pass_unchanged_however_they_were_cut():
    data = bytes(range(256))
    assert printed({"stdout": data[:11]}, {"stdout": data[11:99]}, {"stdout": data[99:]}, items=False) == data


def test_lines_of_several_items_say_whose_they_are_and_never_share_a_line():
    entries = {"stdout": b"a\nb"}, {"stdout": b"c\n\nd"}, {"index": 1, "rank": 2, "stderr": b"e\n"}
    assert printed(*entries, items=True) == b"[0] a\n[0] bc\n[0] \n[0] d\n[1 rank 2] e\n"


def test_a_gap_and_a_failure_are_told_apart_from_the_output(capsys):
    entry = {"stdout": b"end", "skipped": 2000, "truncated": True, "error": "exit code 3"}
    assert printed(entry, items=False) == b"end"
    assert capsys.readouterr().err.splitlines() == [
        "meshd: item 0, attempt 1 on m: 2,000 bytes were not kept",
        "meshd: item 0, attempt 1 on m: the rest was not kept",
        "meshd: item 0, attempt 1 on m failed: exit code 3",
    ]
