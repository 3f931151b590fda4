"""Prints a plan: each member's pick, and a table of candidates with a memory bar for each device."""

import json
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from meshd.cli.terminal import print_table, printable, width_of
from meshd.serving.placement.planner import UNKNOWN, card_of, free_ram
from meshd.serving.placement.preview import Preview
from meshd.serving.placement.vllm import required_vram
from meshd_protocol.fleet import MemberView, Pick
from meshd_protocol.job import JobDocument
from meshd_protocol.placement import Candidate, ModelSpec
from meshd_protocol.units import format_size

_MAX_CANDIDATES = 10
_MIN_BAR_WIDTH = 8
_MAX_BAR_WIDTH = 40


class _MemoryRow(NamedTuple):
    name: str
    layers: int | None
    claim: int
    free: int
    total: int


def print_plan_json(job: JobDocument, picks: list[Pick], found: Preview) -> None:
    answer: dict[str, object] = {"picks": [each.model_dump() for each in picks]}
    answer["candidates"] = [each.model_dump() for each in found.candidates]
    if job.model:
        answer["model"] = job.model.model_dump(exclude_defaults=True)
    if found.shortfall:
        answer["shortfall"] = found.shortfall
    print(json.dumps(answer))


def print_plan(job: JobDocument, members: list[MemberView], picks: list[Pick], found: Preview) -> None:
    for each in picks:
        print(printable(each.line))
    if job.model and job.model.sized:
        print(f"\n{_model_line(job, job.model)}")
    if found.candidates:
        print()
        _print_candidates(found.candidates, {member.name: member for member in members})


def _model_line(job: JobDocument, model: ModelSpec) -> str:
    if model.engine == "vllm":
        weights, need = format_size(model.weight_bytes or 0), format_size(required_vram(job, model))
        return f"model: {weights} of weights, which need {need} of VRAM"
    blocks = model.layers or 0
    weights = format_size(blocks * (model.layer_bytes or 0) + (model.output_bytes or 0))
    cache = format_size(blocks * (model.kv_bytes_per_layer or 0))
    tokens = f" for {model.context:,} tokens" if model.context else ""
    return f"model: {blocks + 1} layers, {weights} of weights, {cache} of KV cache{tokens}"


def _print_candidates(candidates: Sequence[Candidate], members: Mapping[str, MemberView]) -> None:
    rows: list[dict[str, str]] = []
    memories: list[_MemoryRow] = []
    for number, candidate in enumerate(candidates[:_MAX_CANDIDATES], 1):
        lead = {"#": str(number), "SCORE": f"{candidate.score:.2f}"}
        for rank, part in enumerate(candidate.parts):
            for memory in _memories(part, members[part.member]):
                rows.append(lead | _cells(memory, part.member, rank if candidate.subordinates else None))
                memories.append(memory)
                lead = dict.fromkeys(lead, "")
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    table = [columns, *([row[name] for name in columns] for row in rows)]
    used = sum(max(map(width_of, column)) + 2 for column in zip(*table, strict=True))
    width = max(_MIN_BAR_WIDTH, min(_MAX_BAR_WIDTH, shutil.get_terminal_size().columns - used))
    marks = "▒█·" if (sys.stdout.encoding or "").lower().startswith("utf") else "=#."
    bars = ["MEMORY", *(_bar(memory, width, marks) for memory in memories)]
    print_table([*row, bar] for row, bar in zip(table, bars, strict=True))
    hidden = len(candidates) - _MAX_CANDIDATES
    if (stages := candidates[0].pipeline_parallel) > 1:
        print(f"the first is a pipeline of {stages} stages")
    more = f"; --json lists {hidden:,} more" if hidden > 0 else ""
    print(f"{marks[0]} in use  {marks[1]} this job  {marks[2]} free{more}")


def _memories(part: Candidate, member: MemberView) -> Iterator[_MemoryRow]:
    for device in member.devices:
        if device.backend == part.backend and device.index in part.vram:
            card = card_of(device, member)
            layers, claim = part.layers.get(device.index), part.vram[device.index]
            yield _MemoryRow(device.key, layers, claim, card.free, card.total)
    if part.ram or not part.vram:
        yield _MemoryRow("RAM", None, part.ram, free_ram(member), member.memory or UNKNOWN)


def _cells(memory: _MemoryRow, member: str, rank: int | None) -> dict[str, str]:
    return {
        "RANK": "" if rank is None else str(rank),
        "MEMBER": printable(member),
        "DEVICE": memory.name,
        "LAYERS": "" if memory.layers is None else str(memory.layers),
        "CLAIM": format_size(memory.claim) if memory.claim else "-",
        "FREE": "?" if memory.free == UNKNOWN else format_size(memory.free),
    }


def _bar(memory: _MemoryRow, width: int, marks: str) -> str:
    if memory.total in (0, UNKNOWN):
        return ""
    # A claim always shows, however small.
    claim = min(width, max(1 if memory.claim else 0, round(width * memory.claim / memory.total)))
    taken = min(width - claim, round(width * (1 - memory.free / memory.total)))
    return marks[0] * taken + marks[1] * claim + marks[2] * (width - taken - claim)
