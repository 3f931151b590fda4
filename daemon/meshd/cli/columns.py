"""Tables for a screen: when it is narrow, the columns that matter least go first."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshd.cli.terminal import printable, width_of

_GAP = "  "
_LONGEST_CELL, _LEAST_FOR_THE_LAST = 26, 16


@dataclass(frozen=True)
class Column:
    """The highest `spare` is the first to go, and 0 stays."""

    heading: str
    spare: int = 0
    numeric: bool = False


def fit(columns: Sequence[Column], rows: Sequence[Sequence[object]], width: int | None) -> list[str]:
    """The heading and the rows. The last column takes what room is left. With no `width`, nothing is cut."""
    cells = [[column.heading for column in columns]]
    cells += [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    *widths, last = (max(map(width_of, column)) for column in zip(*cells, strict=True))
    kept = list(range(len(widths)))
    if width is not None:
        widths = [min(each, _LONGEST_CELL, max(width // 3, 9)) for each in widths]
        for number in sorted(kept, key=lambda number: -columns[number].spare):
            needed = sum(widths[each] + len(_GAP) for each in kept) + min(
                last, _LEAST_FOR_THE_LAST, width // 5
            )
            if needed > width and columns[number].spare:
                kept.remove(number)
    lines = (
        _GAP.join([*(_padded(row[each], widths[each], columns[each]) for each in kept), row[-1]])
        for row in cells
    )
    return [cut(line.rstrip(), width) for line in lines]


def cut(text: str, width: int | None) -> str:
    if width is None or width_of(text) <= width:
        return text
    text = text[:width]
    while text and width_of(text) >= width:
        text = text[:-1]
    return text + "~"


def _padded(text: str, width: int, column: Column) -> str:
    text = cut(text, width)
    padding = " " * (width - width_of(text))
    return padding + text if column.numeric else text + padding
