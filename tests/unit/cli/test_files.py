import os

import pytest

from meshd.cli.files import read_job, read_lines
from meshd.cli.structured_inputs import read_csv_rows, read_json_values
from meshd_protocol.errors import MeshdError


@pytest.fixture
def saved(tmp_path):
    def save(data, name="input"):
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize(
    "data",
    [
        "a b\né\n".encode(),
        "a b\né".encode(),
        "a b\r\né\r\n".encode("utf-8-sig"),
        "a b\r\né\r\n".encode("utf-16"),
        "a b\ré\r".encode(),
        "\na b\n \t\r\né\n\n".encode(),
    ],
)
def test_lines_read_the_same_however_they_were_saved(saved, data):
    assert list(read_lines(saved(data), null=False)) == ["a b", "é"]


def test_a_name_keeps_every_byte(saved):
    names = [b" edges ", b"caf\xe9", b"a\rb", b"form\x0cfeed", "line\u2028mark".encode()]
    assert [os.fsencode(line) for line in read_lines(saved(b"\n".join(names)), null=False)] == names


def test_nul_separated_names_may_hold_line_ends_and_span_reads(saved):
    names = ["a\nb", "Icon\r", " ", *(f"é{number}" for number in range(30_000))]
    assert list(read_lines(saved("\0".join(names).encode() + b"\0"), null=True)) == names


def test_print0_without_its_option_is_told_the_fix(saved):
    with pytest.raises(MeshdError, match=r"line 1 holds a NUL.*-0"):
        list(read_lines(saved(b"a\0b\0"), null=False))


@pytest.mark.parametrize("data", [b'\xef\xbb\xbf {"count": 2}', b"# a job\r\ncount = 2\r\n"])
def test_a_job_file_needs_no_suffix(saved, data):
    assert read_job(saved(data)) == {"count": 2}


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("job.json", b"count = 2", "not valid JSON"),
        ("job.toml", b"count = ", "not valid TOML"),
        ("job.json", b"[1]", "a job is an object"),
        ("job.toml", b'name = "\xe9"', "not UTF-8"),
    ],
)
def test_a_bad_job_file_is_named_with_its_fault(saved, name, data, cause):
    with pytest.raises(MeshdError, match=f"{name}: {cause}"):
        read_job(saved(data, name))


@pytest.mark.parametrize(
    ("data", "values"),
    [
        (b'[\n{"a": 1},\n2]\n', [{"a": 1}, 2]),
        (b'{"a": 1}\r\n\n2', [{"a": 1}, 2]),
        (b"[1]\n[2]\n", [[1], [2]]),
    ],
)
def test_json_inputs_are_an_array_or_lines(saved, data, values):
    assert read_json_values(saved(data)) == values


def test_bad_json_inputs_name_the_line(saved):
    with pytest.raises(MeshdError, match="line 2"):
        read_json_values(saved(b"1\n{oops}\n"))


@pytest.mark.parametrize(
    "data",
    [b'a,b\n"x,y",01\n', b"\xef\xbb\xbfa;b;\r\n;;\r\nx,y;01;\r\n", b"a\tb\nx,y\t01", b'a, b\n"x,y", 01\n'],
)
def test_csv_rows_read_the_same_however_they_were_saved(saved, data):
    assert read_csv_rows(saved(data)) == [{"a": "x,y", "b": "01"}]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a,b\n1,2\n3\n", "line 3: it has 1 fields"),
        (b"a,a\n1,2\n", "named 'a'"),
        (b"Title,\na,b\n", "does not name"),
    ],
)
def test_an_ambiguous_csv_file_is_refused(saved, data, cause):
    with pytest.raises(MeshdError, match=cause):
        read_csv_rows(saved(data))
