"""Decides what a sent folder leaves out: `.git`, virtual environments, what git ignores, and `exclude`."""

import contextlib
import os
import re
import stat
import subprocess
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

from meshd.files.listing import FileKind, Listing, listing_of
from meshd.files.patterns import Patterns
from meshd.files.tree import Parts

_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta")
# A set of patterns, and the folder that they are relative to, with a slash at its end.
_Rules = tuple[str, Patterns]


class FolderFilter:
    """Lists folders for one job. `exclude` has patterns as in a `.gitignore`, for paths as they arrive."""

    def __init__(self, here: str, exclude: Sequence[str]) -> None:
        # The paths that were left out, as they would have arrived.
        self.left_out: list[str] = []
        self._here = Path(here)
        self._exclude = Patterns(re.sub(r"^\./", "/", each) for each in exclude)
        self._own_rules = cache(lambda folder: _rules_in(folder, folder / ".gitignore"))
        self._repository = cache(_repository_at)

    def listing(self, source: str, destination: Parts) -> Listing:
        """A folder that is named is sent: git's rules do not count if they would leave nothing of it."""
        found, left_out = self._listing(Path(source), destination, git=True)
        shown = (each for each in found.entries if each.kind is not FileKind.FOLDER)
        if left_out and destination and all(each.parts[-1].startswith(".") for each in shown):
            found, left_out = self._listing(Path(source), destination, git=False)
        self.left_out += left_out
        return found

    def _listing(self, source: Path, destination: Parts, *, git: bool) -> tuple[Listing, list[str]]:
        outer, tracked = self._outer_rules(source) if git else ([], set())
        left_out = []
        # By folder, the rules for what is in it. None in one that is ignored, and kept for its tracked files.
        inside: dict[Parts, list[_Rules] | None] = {(): [*outer, self._own_rules(source)]}

        def leaves_out(parts: Parts) -> bool:
            path, arrives, rules = (
                source.joinpath(*parts),
                "/".join((*destination, *parts)),
                inside[parts[:-1]],
            )
            slash = "/" if stat.S_ISDIR(path.lstat().st_mode) else ""
            ignored = git and (rules is None or _ignores(rules, f"{path}{slash}"))
            is_environment = slash and any(os.path.exists(path / sign) for sign in _ENVIRONMENT_SIGNS)
            excluded = parts[-1] == ".git" or is_environment or self._exclude.verdict(arrives + slash)
            if excluded or (ignored and path not in tracked):
                left_out.append(arrives)
                return True
            if slash:
                inside[parts] = None if ignored or rules is None else [*rules, self._own_rules(path)]
            return False

        return listing_of(str(source), keep_links=True, left_out=leaves_out), left_out

    def _outer_rules(self, source: Path) -> tuple[list[_Rules], set[Path]]:
        """The rules from above the folder, the weakest first, and what is tracked in spite of any rule."""
        root = next((each for each in (source, *source.parents) if os.path.exists(each / ".git")), None)
        top = root or (self._here if source.is_relative_to(self._here) else source)
        rules, tracked = self._repository(root) if root else ([], set())
        for above, folder in pairwise(
            each for each in (*source.parents[::-1], source) if each.is_relative_to(top)
        ):
            rules = [*rules, self._own_rules(above)]
            if _ignores(rules, f"{folder}/"):
                return [], tracked
        return rules, tracked


def _ignores(rules: list[_Rules], path: str) -> bool:
    verdicts = (patterns.verdict(path.removeprefix(folder)) for folder, patterns in reversed(rules))
    return next((each for each in verdicts if each is not None), False)


def _rules_in(folder: Path, file: Path) -> _Rules:
    text = file.read_text("utf-8-sig", "surrogateescape") if file.is_file() else ""
    return os.path.join(folder, ""), Patterns(text.split("\n"))


def _repository_at(root: Path) -> tuple[list[_Rules], set[Path]]:
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    own = _git(root, "config", "--path", "core.excludesFile").strip() or settings / "git/ignore"
    forced = _git(root, "ls-files", "-z", "--cached", "--ignored", "--exclude-standard").split("\0")
    tracked = {each for name in filter(None, forced) for each in (root / name, *(root / name).parents)}
    return [_rules_in(root, root / own), _rules_in(root, root / ".git/info/exclude")], tracked


def _git(root: Path, *arguments: str) -> str:
    """What git prints. Nothing, on a machine without it."""
    with contextlib.suppress(FileNotFoundError):
        command = ["git", "-c", "core.fsmonitor=false", *arguments]
        return os.fsdecode(
            subprocess.run(command, cwd=root, capture_output=True, stdin=subprocess.DEVNULL).stdout
        )
    return ""
