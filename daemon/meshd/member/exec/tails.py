"""Answers the leader's question of what a job's running items are, and what they have printed so far."""

from collections.abc import Iterable, Iterator
from itertools import islice

from meshd.member.exec.turn import Turn
from meshd.runner import template
from meshd.runner.channel import OFFSET, STDERR, STDOUT
from meshd_protocol.limits import KIB
from meshd_protocol.runs import TAIL_RUNS, LiveRun, Offsets, Output, Tail, TailRequest

# Over all the runs of an answer, so that it fits a message beside their output.
_ARGUMENT_CHARACTERS = 64 * KIB


def tail(request: TailRequest, turns: Iterable[Turn]) -> Tail:
    found = list(islice(_running(request, turns), TAIL_RUNS))
    read = {(each.lease, each.item): each for each in request.offsets}
    runs: list[LiveRun] = []
    left = request.most_bytes
    for turn, offset, item in found:
        lease = turn.run.grant.lease
        starts = read.get((lease.id, item)) or Offsets(lease=lease.id, item=item)
        # An even share of what is left, so that one endless stream does not crowd out the others.
        share = left // (len(found) - len(runs))
        stderr = _output(turn, offset, STDERR, starts.stderr, share // 2)
        stdout = _output(turn, offset, STDOUT, starts.stdout, share - len(stderr.data))
        left -= len(stdout.data) + len(stderr.data)
        runs.append(
            LiveRun(
                lease=lease.id,
                item=item,
                attempt=turn.run.grant.attempt,
                rank=lease.part.rank if lease.part else None,
                seconds=turn.seconds,
                arguments=_arguments(turn, offset, _ARGUMENT_CHARACTERS // len(found)),
                directory=turn.launch.order["cwd"],
                devices=turn.launch.devices,
                peak_memory=turn.runner.peak_memory(),
                stdout=stdout,
                stderr=stderr,
            )
        )
    return Tail(runs=runs)


def _running(request: TailRequest, turns: Iterable[Turn]) -> Iterator[tuple[Turn, int, int]]:
    for turn in turns:
        if turn.launch.token == request.token:
            on = turn.running
            for offset, item in zip(on, turn.items.slice(on.start, on.stop), strict=False):
                if request.item in (None, item):
                    yield turn, offset, item


def _output(turn: Turn, offset: int, stream: int, start: int, most: int) -> Output:
    runner = turn.runner
    if turn.launch.loaded:
        return runner.printed.output(offset, stream, start, most)
    at, data = runner.rings.read(stream, start, most)
    end = runner.rings.ends[stream]
    # Once the runner has moved on, the rings hold another item's output.
    if runner.board[OFFSET] != offset or end < at + len(data):
        return Output(at=start, end=start)
    return Output(at=at, data=data, end=end)


def _arguments(turn: Turn, offset: int, most: int) -> list[str] | None:
    arguments = turn.launch.arguments
    if turn.launch.kind == "command":
        index, value = turn.index(offset), turn.input(offset)
        arguments = template.filled(arguments, turn.launch.order["templated"], index, value)
    return arguments if sum(len(each) + 1 for each in arguments) <= most else None
