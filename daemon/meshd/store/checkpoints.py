"""The records that point to items' saved checkpoints."""

from meshd.store.streams import Store
from meshd_protocol import codec
from meshd_protocol.models import Count, Token, Wire


class Save(Wire):
    """Points to a checkpoint's archive. It is written after the archive, so a torn save is never seen.

    Records are only added. Of an item's, the one with the highest `age` (its lease's) counts, whichever came
    last: a member that was cut off cannot replace the work of the one that took over.
    """

    v: int = 1
    age: tuple[Count, Count]
    object: Token
    chunks: Count
    sha256: str


def best_first(saves: dict[int, Save]) -> list[Save]:
    return sorted(saves.values(), key=lambda save: save.age)[::-1]


async def saves_on(store: Store, subject: str) -> dict[int, Save]:
    """Return the checkpoint records on a subject, by stream sequence."""
    listed: dict[int, Save] = {}
    # Most items have none, and the server finds that out without reading the stream.
    if await store.objects.last_on(subject):
        while found := await store.objects.first_after(max(listed, default=0), subject):
            listed[found.seq] = codec.decode(Save, found.data)
    return listed
