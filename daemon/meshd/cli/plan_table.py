"""A plan's candidates as a table, with a memory bar for each device."""

import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from meshd.cli.terminal import print_table, printable, width_of
from meshd.serving.placement.supply import UNKNOWN, card_of, free_ram
from meshd.serving.placement.vllm import need_of
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.placement import Candidate, ModelSpec
from meshd_protocol.units import format_size

_SHOWN = 10
_NARROWEST_BAR = 8
_WIDEST_BAR = 40


class _Memory(NamedTuple):
    name: str
    layers: int | None
    claim: int
    free: int
    total: int


def model_line(job: JobDocument, model: ModelSpec) -> str:
    if model.engine == "vllm":
        weights, need = format_size(model.weight_bytes or 0), format_size(need_of(job, model))
        return f"model: {weights} of weights, which need {need} of VRAM"
    blocks = model.layers or 0
    weights = format_size(blocks * (model.layer_bytes or 0) + (model.output_bytes or 0))
    cache = format_size(blocks * (model.kv_bytes_per_layer or 0))
    tokens = f" for {model.context:,} tokens" if model.context else ""
    return f"model: {blocks + 1} layers, {weights} of weights, {cache} of KV cache{tokens}"


def print_candidates(candidates: Sequence[Candidate], members: Mapping[str, MemberView]) -> None:
    rows: list[dict[str, str]] = []
    memories: list[_Memory] = []
    for number, candidate in enumerate(candidates[:_SHOWN], 1):
        lead = {"#": str(number), "SCORE": f"{candidate.score:.2f}"}
        for rank, part in enumerate(candidate.parts):
            for memory in _memories(part, members[part.member]):
                rows.append(lead | _cells(memory, part.member, rank if candidate.subordinates else None))
                memories.append(memory)
                lead = dict.fromkeys(lead, "")
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    table = [columns, *([row[name] for name in columns] for row in rows)]
    used = sum(max(map(width_of, column)) + 2 for column in zip(*table, strict=True))
    width = max(_NARROWEST_BAR, min(_WIDEST_BAR, shutil.get_terminal_size().columns - used))
    marks = "▒█·" if (sys.stdout.encoding or "").lower().startswith("utf") else "=#."
    bars = ["MEMORY", *(_bar(memory, width, marks) for memory in memories)]
    print_table([*row, bar] for row, bar in zip(table, bars, strict=True))
    more = f"; --json lists {len(candidates) - _SHOWN:,} more" if len(candidates) > _SHOWN else ""
    print(f"{marks[0]} in use  {marks[1]} this job  {marks[2]} free{more}")


def _memories(part: Candidate, member: MemberView) -> Iterator[_Memory]:
    for device in member.devices:
        if device.backend == part.backend and device.index in part.vram:
            card = card_of(device, member)
            yield _Memory(
                device.key, part.layers.get(device.index), part.vram[device.index], card.free, card.total
            )
    if part.ram or not part.vram:
        yield _Memory("RAM", None, part.ram, free_ram(member), member.memory or UNKNOWN)


def _cells(memory: _Memory, member: str, rank: int | None) -> dict[str, str]:
    return {
        "RANK": "" if rank is None else str(rank),
        "MEMBER": printable(member),
        "DEVICE": memory.name,
        "LAYERS": "" if memory.layers is None else str(memory.layers),
        "CLAIM": format_size(memory.claim) if memory.claim else "-",
        "FREE": "?" if memory.free == UNKNOWN else format_size(memory.free),
    }


def _bar(memory: _Memory, width: int, marks: str) -> str:
    if memory.total in (0, UNKNOWN):
        return ""
    # A claim always shows, however small.
    claim = min(width, max(bool(memory.claim), round(width * memory.claim / memory.total)))
    taken = min(width - claim, round(width * (1 - memory.free / memory.total)))
    return marks[0] * taken + marks[1] * claim + marks[2] * (width - taken - claim)
