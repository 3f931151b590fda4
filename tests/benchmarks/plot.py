"""Draws the races in the benchmarks' output: `python -m tests.benchmarks.plot <output >plot.svg`."""

import re
import sys
from collections.abc import Iterator
from html import escape

# By benchmark: the panel's title, and the unit of the figures that it shows.
_PANELS = {
    "commands": ("2,000 runs of /bin/true: items a second, more is better", "items a second"),
    "calls": ("2,000,000 Python calls: items a second, more is better", "items a second"),
    "futures": ("20,000 futures: calls a second, more is better", "items a second"),
    "one_call": ("One call on an idle executor: milliseconds, less is better", "ms"),
    "array": ("A 64 MiB array, there and back: milliseconds, less is better", "ms"),
}
_WIDTH, _LABELS, _BARS, _ROW = 680, 210, 370, 21
_OURS, _PEERS = "#1f6fb2", "#a9b0b8"


def medians(output: str, benchmark: str, unit: str) -> dict[str, str]:
    section = re.search(rf"^{benchmark} \(.*\n((?:  .*\n)+)", output, re.MULTILINE)
    if not section:
        sys.exit(f"the output has no figures for {benchmark}")
    # Only the default bus is drawn.
    return dict(re.findall(rf"^  (?!plain)(.+): {unit} +([0-9,.]+)", section[1], re.MULTILINE))


def _panel(title: str, figures: dict[str, str], top: int) -> Iterator[str]:
    values = {name: float(text.replace(",", "")) for name, text in figures.items()}
    yield f'<text x="12" y="{top}" font-weight="bold">{escape(title)}</text>'
    for row, name in enumerate(sorted(values, key=values.__getitem__, reverse="more" in title), 1):
        y, length = top + row * _ROW, max(1, _BARS * values[name] / max(values.values()))
        colour = _OURS if name.startswith("meshd") else _PEERS
        yield f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{_LABELS}" y="{y - 12}" width="{length:.0f}" height="15" fill="{colour}"/>'
        yield f'<text x="{_LABELS + length + 6:.0f}" y="{y}">{figures[name]}</text>'


def drawn(output: str) -> str:
    shapes, top = [], _ROW + 4
    for benchmark, (title, unit) in _PANELS.items():
        figures = medians(output, benchmark, unit)
        shapes += _panel(title, figures, top)
        top += (len(figures) + 2) * _ROW - 6
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{top - _ROW}" '
        'font-family="sans-serif" font-size="13" fill="#1c2128">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>"])


if __name__ == "__main__":
    print(drawn(sys.stdin.read()))
