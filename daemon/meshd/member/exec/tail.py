"""Answers the leader's question of what a job's running items are, and what they have printed so far."""

from collections.abc import Iterable, Iterator
from itertools import islice

from meshd.member.exec.invocation import Invocation
from meshd.runner import template
from meshd.runner.channel import STDERR, STDOUT
from meshd_protocol.limits import KIB
from meshd_protocol.runs import TAIL_RUNS, LiveRun, Offsets, Tail, TailRequest

# Over all the runs of an answer, so that it fits a message beside their output.
_ARGUMENT_CHARACTERS = 64 * KIB


def tail(request: TailRequest, invocations: Iterable[Invocation]) -> Tail:
    found = list(islice(_running(request, invocations), TAIL_RUNS))
    read = {(each.lease, each.item): each for each in request.offsets}
    runs: list[LiveRun] = []
    left = request.most_bytes
    for invocation, offset, item in found:
        lease = invocation.run.grant.lease
        starts = read.get((lease.id, item)) or Offsets(lease=lease.id, item=item)
        # An even share of what is left, so that one endless stream does not crowd out the others.
        share = left // (len(found) - len(runs))
        stderr = invocation.output.read(offset, STDERR, starts.stderr, share // 2)
        stdout = invocation.output.read(offset, STDOUT, starts.stdout, share - len(stderr.data))
        left -= len(stdout.data) + len(stderr.data)
        runs.append(
            LiveRun(
                lease=lease.id,
                item=item,
                attempt=invocation.run.grant.attempt,
                rank=lease.part.rank if lease.part else None,
                seconds=invocation.seconds,
                arguments=_arguments(invocation, offset, _ARGUMENT_CHARACTERS // len(found)),
                directory=invocation.launch.order["cwd"],
                devices=invocation.launch.devices,
                peak_memory=invocation.runner.peak_memory(),
                stdout=stdout,
                stderr=stderr,
            )
        )
    return Tail(runs=runs)


def _running(
    request: TailRequest, invocations: Iterable[Invocation]
) -> Iterator[tuple[Invocation, int, int]]:
    for invocation in invocations:
        if invocation.launch.token == request.token:
            offsets = invocation.running
            for offset, item in zip(
                offsets, invocation.items.slice(offsets.start, offsets.stop), strict=False
            ):
                if request.item in (None, item):
                    yield invocation, offset, item


def _arguments(invocation: Invocation, offset: int, max_characters: int) -> list[str] | None:
    arguments = invocation.launch.arguments
    if invocation.launch.kind == "command":
        index, value = invocation.index(offset), invocation.input(offset)
        arguments = template.filled(arguments, invocation.launch.order["templated"], index, value)
    return arguments if sum(len(each) + 1 for each in arguments) <= max_characters else None
