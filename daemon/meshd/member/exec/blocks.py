"""Values that a runner has packed already. They are unpacked only to be cut inside a block."""

from dataclasses import dataclass
from typing import Any

from meshd.runner.packing import BLOCK_VALUES
from meshd_protocol import codec


@dataclass(frozen=True)
class Blocks:
    blocks: list[bytes]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, span: slice) -> "Blocks | list[Any]":
        start, stop, _ = span.indices(self.count)
        first, skipped = divmod(start, BLOCK_VALUES)
        end = -(-stop // BLOCK_VALUES)
        covered = min(self.count, end * BLOCK_VALUES) - first * BLOCK_VALUES
        whole = Blocks(self.blocks[first:end], covered)
        return whole if covered == stop - start else whole.unpacked()[skipped : skipped + stop - start]

    @property
    def size(self) -> int:
        return sum(map(len, self.blocks))

    def unpacked(self) -> list[Any]:
        values: list[Any] = codec.unpack(codec.pack_with({}, "values", self.blocks, self.count))["values"]
        return values
