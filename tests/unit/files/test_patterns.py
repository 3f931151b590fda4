"""Random ignore files, against git itself."""

import random
import subprocess

import pytest

from meshd.client.ignoring import FolderFilter
from meshd.files.listing import FileKind
from tests.fleet.files.trees import plant

FOLDERS = ["", "a/", "a/b/", "b/", "b/a/a/"]
NAMES = ["x.c", "ab", "c", ".d", "e f", "#g", "[h]", "!i"]
PIECES = [
    "a",
    "b",
    "c",
    "*",
    "**",
    "*.c",
    "?",
    "a*",
    "[a-b]",
    "[!a]*",
    "e f",
    "\\#g",
    "\\[h]",
    "\\!i",
    "[",
    ".*",
    "c  ",
]


@pytest.mark.parametrize("seed", range(40))
def test_a_folder_keeps_what_git_keeps(tmp_path, seed):
    chance = random.Random(seed)

    def line():
        path = "/".join(chance.choices(PIECES, k=chance.choice([1, 1, 1, 2, 3])))
        return (
            chance.choice(["", "", "!"]) + chance.choice(["", "", "/"]) + path + chance.choice(["", "", "/"])
        )

    rules = {
        f"{each}.gitignore": "\n".join(line() for _ in range(4)).encode()
        for each in chance.sample(FOLDERS, 3)
    }
    plant(tmp_path, {folder + name: b"" for folder in FOLDERS for name in NAMES} | rules)
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    kept = subprocess.check_output(
        ["git", "ls-files", "-z", "--others", "--exclude-standard"], cwd=tmp_path, text=True
    )
    found = FolderFilter(str(tmp_path), []).listing(str(tmp_path), ()).entries
    assert {"/".join(each.parts) for each in found if each.kind is FileKind.FILE} == {*kept.split("\0")} - {
        ""
    }, rules
