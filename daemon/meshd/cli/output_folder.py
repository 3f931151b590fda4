"""Where `meshd run` puts the files that its items leave, and what it says of them."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from meshd.cli.options import command_line
from meshd.client import fetching
from meshd.client.earlier_files import new_folder
from meshd.client.for_commands import save
from meshd_protocol.errors import invalid

if TYPE_CHECKING:
    from meshd.client.blocking import Job
    from meshd.client.pages import Page
    from meshd_protocol.job import JobDocument

_DEFAULT_FOLDER = "meshd-output"


class OutputFolder:
    def __init__(self, folder: str | None, document: "JobDocument", *, sends: bool) -> None:
        """Tells a mistake before the job runs, and not when its first files come."""
        self._asked = folder is not None
        self._globs = bool(document.collect)
        self._target = None if folder is None else fetching.Target(folder)
        self._private = self._any = False
        if folder is not None:
            if not (document.collect or (sends and document.collect is None)):
                raise invalid("--output needs --collect or --send, for files to come back")
            fetching.prepare(folder)

    def on_private_fleet(self) -> None:
        self._private = True
        if self._globs and not self._asked:
            raise invalid("--collect needs --output DIR here, since a private fleet keeps nothing")

    def take(self, job: "Job", page: "Page") -> None:
        self._any = self._any or page.has_files
        if self._target is None and self._private and self._any:
            self._target = fetching.Target(new_folder(_DEFAULT_FOLDER))
        if self._target:
            save(job, page, self._target)

    def report(self, job: "Job", say: Callable[[str], None], *, any_succeeded: bool) -> None:
        if self._target is None:
            if self._any:
                say(f"to get its files: {command_line('fetch', job.id, 'DIR')}")
            elif self._globs and any_succeeded:
                say("no item left a file that --collect matches")
        elif not self._asked:
            say(f"its items left files, which are in {self._target.folder}; --output DIR chooses the place")
        elif any_succeeded and not self._any:
            kind = "file that --collect matches" if self._globs else "new file"
            say(f"no item left a {kind}, so nothing was written to {self._target.folder}")
