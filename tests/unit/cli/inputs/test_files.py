import json
import os
from functools import partial

import pytest

from meshd.cli.inputs.files import read_job
from meshd.cli.inputs.items import read_csv_rows, read_json_values, read_lines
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
        ('["é"]\r\n'.encode("utf-16"), ["é"]),
        (b"\xef\xbb\xbf1\n\xef\xbb\xbf2\n", [1, 2]),
        (b" [ ] ", []),
        (b"", []),
    ],
)
def test_json_inputs_are_an_array_or_lines(saved, data, values):
    assert list(read_json_values(saved(data))) == values


@pytest.mark.parametrize("form", ["[{}]", "{}"], ids=["array", "lines"])
def test_json_values_are_whole_across_reads(saved, form):
    values = [{"n": number, "text": "é" * 997} for number in range(5000)]
    entries = (",\n" if "[" in form else "\n").join(json.dumps(each, ensure_ascii=False) for each in values)
    assert list(read_json_values(saved(form.format(entries).encode()))) == values
    with pytest.raises(MeshdError, match="line 5001"):
        list(read_json_values(saved(form.format(entries + "\noops").encode())))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"1\n{oops}\n", "line 2: not valid JSON"),
        (b"1\n2024-01-31\n", "line 2: .*more follows a value"),
        (b"[1,\n2", "line 2: .*Expecting ','"),
        (b'"a"\n"caf\xe9"\n', "line 2: .*not UTF-8"),
    ],
)
def test_bad_json_inputs_name_the_line(saved, data, cause):
    with pytest.raises(MeshdError, match=cause):
        list(read_json_values(saved(data)))


@pytest.mark.parametrize(
    "data",
    [
        b'a,b\n"x,y",01\n',
        b"\xef\xbb\xbfa;b;\r\n;;\r\nx,y;01;\r\n",
        b"a\tb\nx,y\t01",
        b'a, b\n"x,y", 01\n',
        b'\n,\n"a","b"\r"x,y","01",\r',
        b"sep=|\r\na|b\r\nx,y|01\r\n",
        'a\tb\r\n"x,y"\t01\r\n'.encode("utf-16"),
    ],
)
def test_csv_rows_read_the_same_however_they_were_saved(saved, data):
    assert list(read_csv_rows(saved(data))) == [{"a": "x,y", "b": "01"}]


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (b"a,b\n 1 ,1e3\n", [{"a": " 1 ", "b": "1e3"}]),
        (b'"a\r\nb",c\r\n"1\r\n\r\n2",\r\n', [{"a\r\nb": "1\r\n\r\n2", "c": ""}]),
        (b"dose, mg;name\n2;x\n", [{"dose, mg": "2", "name": "x"}]),
        (b'only\n"x;y"\n', [{"only": "x;y"}]),
        (b"a,b\r\n", []),
        (b"", []),
    ],
)
def test_csv_cells_stay_as_they_were_written(saved, data, rows):
    assert list(read_csv_rows(saved(data))) == rows


def test_a_cell_that_names_a_file_keeps_bytes_that_are_not_utf8(saved):
    name = saved(b"", os.fsdecode(b"caf\xe9.png"))
    assert list(read_csv_rows(saved(b"image\n" + os.fsencode(name)))) == [{"image": name}]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\na,b\n1,2\n3\n", "line 4: it has 1 fields"),
        (b"a,b\n1,2,3\n", "line 2: '3' is in a column"),
        (b"a,a\n1,2\n", "line 1: two columns are named 'a'"),
        (b"Title,\na,b\n", "line 2: .*does not name"),
        (b"Title\n\na;b\n1;2\n", "line 1: .*next line has semicolons"),
        (b"dose, mg;name\n1,5;x\n", "line 1: .*commas and semicolons.*sep=;"),
        (b'a,b\n1,"2\n3,4\n', "line 2: a quote is not closed"),
        (b"a,b\n1,2\na,b\n", "line 3: it repeats the names"),
        (b"a,b\n1,caf\xe9\n", "line 2: .*not UTF-8"),
        ("a,b\n".encode("utf-16-le"), "line 1 holds a NUL"),
    ],
)
def test_an_ambiguous_csv_file_is_refused_by_line(saved, data, cause):
    with pytest.raises(MeshdError, match=cause):
        list(read_csv_rows(saved(data)))


@pytest.mark.parametrize("read", [partial(read_lines, null=False), read_csv_rows, read_json_values])
def test_a_line_without_end_is_refused_before_it_is_all_read(saved, read):
    with pytest.raises(MeshdError, match="line 2 is over the limit"):
        list(read(saved(b'1\n"' + b"x" * 5_000_000)))
