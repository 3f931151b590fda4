"""Files that jobs share. It uploads them as a daemon's runtime does, and checks that none goes too early."""

from collections import Counter
from collections.abc import Callable

from meshd.leader import events
from meshd_protocol import journal
from meshd_protocol.job import JobDocument
from tests.simulation.violation import require


class Uploads:
    def __init__(self, world) -> None:
        self._world = world
        self._beginning: dict[int, Callable] = {}
        # By job name, how many submissions a leader has been told to expect.
        self._promised: Counter[str] = Counter()
        self._overdrawn = False
        # By job id, the tokens that the journal says it needs.
        self._owned: dict[int, set[str]] = {}

    def send(self, document: JobDocument, then: Callable) -> None:
        """Uploads the document's file through whoever leads, and again until one has it."""
        world, (sha256,), waiting = self._world, document.contents, [then]

        def begin(leadership) -> None:
            # Negative, so that it is no client's.
            self._beginning[ticket := -world.random.getrandbits(48)] = lambda: leadership.request(
                lambda: world.store.objects.setdefault(sha256, 1), lambda stored: end(leadership, stored)
            )
            leadership.tell(events.Asked(ticket, events.BeginUpload(sha256, 1)))

        def end(leadership, stored: int | None) -> None:
            leadership.tell(events.UploadEnded(sha256, whole=bool(stored)))
            if stored and waiting:
                world.seen["files uploaded"] += 1
                self._promised[document.name] += 1
                world.clock.after(world.random.choice((0, 0.01, 0.5, 3)), waiting.pop())

        def attempt() -> None:
            if waiting:
                for daemon in world.leaders:
                    world.bus.send(None, daemon, begin, daemon.leadership)
                world.clock.after(1.5, attempt)

        attempt()

    def hear(self, leadership, reply: events.Reply) -> bool:
        """Returns whether the reply was to an upload."""
        if write := self._beginning.pop(reply.ticket, None):
            write()
        return write is not None

    def submitted(self, document: JobDocument, *, retry: bool) -> None:
        if document.contents:
            self._promised[document.name] -= 1
            # A repeat or a retry redeems a promise that was made to another job.
            self._overdrawn |= retry or self._promised[document.name] < 0

    def may_be_missing(self, document: JobDocument) -> bool:
        """A promise is the word of one leader."""
        return bool(document.contents) and (self._overdrawn or self._world.seen["elections"] > 1)

    def recorded(self, change: journal.Change) -> None:
        if "uploads" not in self._world.faults.kinds:
            return
        if isinstance(change, journal.Admitted) and not change.rejected:
            uploaded = {*change.sent, *filter(None, [change.upload])}
            require(uploaded <= self._world.store.objects.keys(), 21, f"job {change.job} lacks its files")
            self._owned[change.job] = {change.token, *change.lineage, *uploaded}
        elif isinstance(change, journal.Forgotten | journal.Emptied):
            self._owned.pop(change.job, None)

    def purging(self, purge: events.Purge) -> None:
        self._world.seen["uploads purged"] += len(purge.objects & self._world.store.objects.keys())
        for job, tokens in self._owned.items():
            require(tokens.isdisjoint(purge.objects | purge.results), 21, f"a purge takes from job {job}")
