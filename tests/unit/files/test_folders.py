import io
import os
import tarfile

import pytest

from meshd.files.archive import ArchiveFile, pack, unpack
from meshd.files.listing import Globs, listing_of
from meshd.files.tree import Tree
from meshd.member.scratch.sent_files import Source
from meshd.member.scratch.sent_folder import SentFolder
from meshd_protocol.errors import MeshdError
from meshd_protocol.job import parse_job
from tests.fleet.files.trees import contents, plant

ODD = os.fsdecode(b"caf\xe9 $(x)\n*" + b"n" * 200)


def packed(folder, globs=None, *, keep_links=True):
    found = listing_of(str(folder), globs or Globs(), keep_links=keep_links)
    return b"".join(pack(found.entries, lambda path: open(path, "rb")))


def tar_of(*members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, link
            archive.addfile(member)
    return data.getvalue()


def opened(data):
    return ArchiveFile(io.BytesIO(data))


def unpacked(data, folder, *, links=True):
    folder.mkdir(exist_ok=True)
    with Tree.at(str(folder)) as tree:
        list(unpack(opened(data), tree, links=links))
    return contents(folder)


def test_a_folder_comes_out_as_it_went_in(tmp_path):
    files = {"a/b/big": bytes(range(256)) * 5000, "empty": b"", ODD: b"x", "none/": None, "run.sh": b"true"}
    source = plant(tmp_path / "in", files)
    (source / "run.sh").chmod(0o4755)
    (source / "a/latest").symlink_to(source / "a/b")
    assert unpacked(packed(source), tmp_path / "out") == files | {"a/latest": "b"}
    assert (tmp_path / "out/run.sh").stat().st_mode & 0o4100 == 0o100
    assert not os.access(tmp_path / "out/empty", os.X_OK)


def test_the_same_files_give_the_same_bytes(tmp_path):
    first, second = (
        plant(tmp_path / "1", {"a": b"1", "b": b"2"}),
        plant(tmp_path / "2", {"b": b"2", "a": b"1"}),
    )
    os.utime(second / "a", (1, 1))
    assert packed(first) == packed(second)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("../out", tarfile.REGTYPE, "")], "leads outside"),
        ([("{root}/out", tarfile.REGTYPE, "")], "leads outside"),
        ([("link", tarfile.SYMTYPE, "..")], "link that leads outside"),
        ([("link", tarfile.SYMTYPE, "{root}")], "link that leads outside"),
        ([("hard", tarfile.LNKTYPE, "../out")], "not a plain file"),
        ([("pipe", tarfile.FIFOTYPE, "")], "not a plain file"),
    ],
)
def test_an_archive_cannot_reach_outside_its_folder(tmp_path, members, cause):
    data = tar_of(
        *((name.format(root=tmp_path), kind, to.format(root=tmp_path)) for name, kind, to in members)
    )
    with pytest.raises(MeshdError, match=cause):
        unpacked(data, tmp_path / "target")
    assert contents(tmp_path) == {"target/": None}


@pytest.mark.parametrize(("repeats", "length"), [(1, max(100_000, io.DEFAULT_BUFFER_SIZE + 1)), (2000, 200)])
def test_endless_headers_are_refused(tmp_path, repeats, length):
    header = tarfile.TarInfo("x" * length).tobuf(tarfile.GNU_FORMAT)
    with pytest.raises(MeshdError, match="not a whole"):
        unpacked(header[: -tarfile.BLOCKSIZE] * repeats + header, tmp_path)


def test_a_chain_of_links_stays_inside(tmp_path):
    data = tar_of(("here", tarfile.SYMTYPE, "."), ("up", tarfile.SYMTYPE, "here/.."))
    unpacked(data, tmp_path / "target")
    assert (tmp_path / "target/up").resolve() == tmp_path / "target"


def test_nothing_is_written_through_a_link_that_is_in_the_way(tmp_path):
    outside, target = plant(tmp_path / "outside", {"kept": b"mine"}), plant(tmp_path / "target", {})
    (target / "file").symlink_to(outside / "kept")
    (target / "folder").symlink_to(outside)
    with pytest.raises(OSError, match="a link or a file is where a folder belongs"):
        unpacked(tar_of(("file", tarfile.REGTYPE, ""), ("folder/kept", tarfile.REGTYPE, "")), target)
    assert contents(outside) == {"kept": b"mine"}
    assert contents(target)["file"] == b""


@pytest.mark.parametrize("cut", [0, 100, 1024])
def test_a_torn_archive_leaves_no_torn_file(tmp_path, cut):
    data = packed(plant(tmp_path / "in", {"file": b"x" * 2000}))
    with pytest.raises(MeshdError, match="not a whole"):
        unpacked(data[:cut], tmp_path / "out")
    assert contents(tmp_path / "out") == {}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["*.txt"], ["a.txt", "a[1].txt"]),
        (["**/*.txt"], ["a.txt", "a[1].txt", "out/b.txt", "out/deep/c.txt"]),
        (["out"], ["out/.hidden", "out/b.txt", "out/deep/c.txt"]),
        (["./out/*/*", ".*"], [".a.txt", "out/deep/c.txt"]),
        (["{}.txt", "{index}.log"], ["7.log", "a[1].txt"]),
        (["nothing*"], []),
    ],
)
def test_globs_match_as_in_a_shell(tmp_path, patterns, expected):
    names = ["a.txt", ".a.txt", "a[1].txt", "7.log", "out/b.txt", "out/.hidden", "out/deep/c.txt"]
    found = listing_of(
        str(plant(tmp_path, dict.fromkeys(names, b"x"))),
        Globs.for_item(patterns, (7, "a[1]")),
        keep_links=False,
    )
    assert sorted("/".join(entry.parts) for entry in found.entries if entry.size) == expected


def test_a_folder_is_put_back_as_it_was_sent(tmp_path):
    files = {"data/same": b"1", "data/edited": b"2", "data/gone/file": b"3", "locked/file": b"4", "old": b"5"}
    sources = [packed(plant(tmp_path / "in", files)), b"new"]
    send = [Source("", None, ()), Source("", None, ("old",), archive=False)]
    folder, sent = plant(tmp_path / "work", {}), SentFolder(send)

    def fill():
        with Tree.at(str(folder)) as tree:
            sent.reset(tree, [])
            for number in (missing := sent.missing):
                sent.copy_in(tree, number, opened(sources[number]))
        assert contents(folder) == files | {"old": b"new"}
        return missing

    assert fill() == [1, 0]
    untouched = (folder / "data/same").stat().st_ctime_ns
    (folder / "extra").write_text("x")
    assert fill() == []
    (folder / "data/edited").write_text("9")
    (folder / "data/gone").rename(folder / "moved")
    (folder / "data/gone").symlink_to(tmp_path / "in")
    (folder / "locked").chmod(0)
    assert fill() == [0]
    assert (folder / "data/same").stat().st_ctime_ns == untouched
    assert contents(tmp_path / "in") == files


def test_a_folder_of_any_depth_is_removed(tmp_path):
    with Tree.at(str(tmp_path)) as tree:
        with tree.below(("d",) * 1500, make=True) as deepest:
            os.fchmod(deepest.descriptor, 0)
        tree.remove("d")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"send": ["run.sh"]}, "is a path.*api.upload"),
        ({"send": [{"path": "a/../../b", "sha256": "0" * 64}]}, "leads outside"),
        ({"send": [{"path": "/etc/b", "sha256": "0" * 64}]}, "leads outside"),
        ({"send": [{"path": ".", "sha256": "0" * 64}]}, "needs a name"),
        ({"send": [{"path": "a", "sha256": "*"}]}, "sha256"),
        ({"collect": ["../*"]}, "leads outside"),
        ({"collect": ["/etc/*"]}, "leads outside"),
        ({"collect": "*.txt"}, "should be a list"),
    ],
)
def test_a_document_names_only_uploads_and_places_inside_the_scratch_folder(fields, cause):
    with pytest.raises(MeshdError, match=cause):
        parse_job({"command": ["true"], **fields})
