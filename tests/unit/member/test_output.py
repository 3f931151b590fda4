import os

from meshd.member.exec.output import MarkSplitter
from meshd.runner.channel import MARK, emit


def marked(offset, data):
    ours, theirs = os.pipe()
    emit(theirs, offset, data)
    os.close(theirs)
    with open(ours, "rb") as pipe:
        return pipe.read()


def by_item(*reads):
    pieces, found = MarkSplitter(), {}
    for number, data in enumerate(reads, 1):
        for offset, text in pieces.split(data, more=number < len(reads)):
            found[offset] = found.get(offset, b"") + text
    return found


def test_each_byte_goes_to_its_item_wherever_a_read_is_cut():
    stream = b"raw\0" + marked(7, b"seven\n") + marked(-2, MARK + bytes(256)) + b" again\0"
    wanted = {None: b"raw\0 again\0", 7: b"seven\n", -2: MARK + bytes(256)}
    for cut in range(len(stream)):
        assert by_item(stream[:cut], stream[cut:]) == wanted


def test_a_print_longer_than_an_atomic_write_is_whole():
    data = bytes(range(256)) * 40
    assert by_item(marked(3, data)) == {3: data}


def test_bytes_that_only_look_like_a_mark_are_kept():
    assert by_item(b"a" + MARK + b"\xff" * 9) == {None: b"a" + MARK + b"\xff" * 9}
