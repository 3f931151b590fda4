"""Open jobs. Their writer appends each item's own index as its input, so a misplaced one shows."""

from meshd_protocol import api, codec
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.ranges import Ranges
from tests.simulation.violation import require

# Enough for a few inputs to be worth a snapshot under tight quotas.
_PADDING = "x" * 40


class Appends:
    def __init__(self, world) -> None:
        self._world = world
        # By job name, the items whose records the reader has given up.
        self.discarded: dict[str, Ranges] = {}

    def feed(self, submission, start: int = 0) -> None:
        world, total = self._world, submission.script.total
        stop = min(total, start + world.random.choice((1, 1, 3, 20)))
        once = world.random.choice(({"offset": start}, {"key": f"from-{start}"}))
        # A small append travels in the journal, and a large one as an object.
        padding = _PADDING * world.random.choice((1, 5000 // len(_PADDING) // max(1, stop - start) + 1))
        inputs = [[index, padding] for index in range(start, stop)]
        request = (
            api.AppendRequest(job=submission.id, inputs=inputs, **once)
            if inputs
            else api.CloseRequest(job=submission.id)
        )

        def answered(answer: dict | MeshdError) -> None:
            if isinstance(answer, MeshdError):
                if answer.code != ErrorCode.CLOSED and submission in world.client.submissions:
                    world.clock.after(0.5, send)
            elif inputs:
                require(answer["first"] == start, 25, f"item {start} became item {answer['first']}")
                world.clock.after(world.random.choice((0, 0.01, 0.3)), self.feed, submission, stop)

        def send() -> None:
            if not submission.last_page:
                world.client.ask(request, answered)

        send()

    def to_discard(self, submission) -> Ranges:
        name = submission.script.document.name
        if submission.script.document.open and self._world.random.random() < 0.7:
            self.discarded[name] = submission.cursor
        return self.discarded.get(name, Ranges())

    def check_grant(self, grant, name: str) -> None:
        lease, covered = grant.lease, Ranges.union(Ranges.span(*each[:2]) for each in grant.appended)
        require(not lease.items - covered, 25, f"a lease of {name} lacks inputs")
        for start, stop, chunk, *_, inline in grant.appended:
            if data := inline or self._world.store.chunks.get((lease.token, chunk)):
                indexes = [index for index, _ in codec.unpack(data)]
                require(indexes == [*range(start, stop)], 25, f"items from {start} of {name} got {indexes}")
            else:
                unread = Ranges.span(start, stop) - self.discarded.get(name, Ranges())
                require(not unread, 21, f"the inputs {unread} of {name} are gone")

    def close_strays(self, state) -> None:
        """A submission that was repeated after its job was forgotten makes a job that has no writer."""
        client = self._world.client
        followed = [state.ledger.job(each.id) for each in client.submissions if not each.last_page]
        for job in state.jobs.values():
            if (
                job.record.takes_items
                and client.all_acknowledged
                and not any(job.record is each for each in followed)
            ):
                client.ask(api.CloseRequest(job=job.id))
