"""Saves the files of `meshd run`."""

from collections.abc import Callable

from meshd.cli.options import command_line
from meshd.client.blocking import Job
from meshd.client.download import make_writable_folder, new_folder, split_folder
from meshd.client.results import ResultPage
from meshd_protocol.errors import invalid
from meshd_protocol.job import JobDocument

_DEFAULT_FOLDER = "meshd-output"


class OutputFolder:
    """Saves the files that the items of `meshd run` leave, and says where they are."""

    def __init__(self, folder: str | None, document: JobDocument, *, flat: bool) -> None:
        """Checks `--output` now, so that a mistake shows before the job runs."""
        self._folder = folder
        self._asked = folder is not None
        self._globs = bool(document.collect)
        self._private = self._has_files = False
        self._flat = flat
        if flat and folder is None:
            raise invalid("--flat goes with --output DIR")
        if folder is not None:
            if not (document.keeps_files or (document.after_each and document.collect is None)):
                raise invalid("--output needs --collect or --send, for files to come back")
            make_writable_folder(folder if flat else split_folder(folder)[0])

    def on_private_fleet(self) -> None:
        self._private = True
        if self._globs and not self._asked:
            raise invalid("--collect needs --output DIR here, since a private fleet keeps nothing")

    def save(self, job: Job, page: ResultPage) -> None:
        self._has_files = self._has_files or page.has_files
        if self._folder is None and self._private and self._has_files:
            self._folder = new_folder(_DEFAULT_FOLDER)
        if self._folder is not None:
            job.fetch_page(page, self._folder, flat=self._flat)

    def report(self, job: Job, say: Callable[[str], None], *, any_succeeded: bool) -> None:
        if self._folder is None:
            if self._has_files:
                say(f"to get its files: {command_line('fetch', job.id, 'DIR')}")
            elif self._globs and any_succeeded:
                say("no item left a file that --collect matches")
        elif not self._asked:
            say(f"its items left files, which are in {self._folder}; --output DIR chooses the place")
        elif any_succeeded and not self._has_files:
            kind = "file that --collect matches" if self._globs else "new file"
            say(f"no item left a {kind}, so nothing was written to {self._folder}")
