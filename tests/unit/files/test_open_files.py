"""Telling whether a file of a checkpoint is being written."""

import os
import sys

import pytest

from meshd.guard.tree import file_open_for_writing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def test_a_file_is_being_written_while_a_descriptor_for_writing_is_open(tmp_path):
    (path := tmp_path / "state").write_text("whole")
    with path.open("a"):
        assert file_open_for_writing([os.getpid()], str(tmp_path)) == "state"
    with path.open():
        assert file_open_for_writing([os.getpid()], str(tmp_path)) is None


def test_a_file_that_was_emptied_is_being_written_before_its_descriptor_shows(tmp_path):
    (tmp_path / "sub").mkdir()
    with (tmp_path / "sub/state").open("w"):
        assert file_open_for_writing([], str(tmp_path)) == "sub/state"
    assert file_open_for_writing([], str(tmp_path)) is None
