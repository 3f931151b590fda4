"""The small records beside blobs: the seal of sent content, and the pointer to a saved checkpoint."""

from meshd.store.streams import Store, erase
from meshd_protocol import codec
from meshd_protocol.models import Count, Token, WireModel

_SEAL = "whole"


class _Seal(WireModel):
    """Marks sent content as present. The leader adds it once the pieces have given the hash."""

    v: int = 1
    size: Count


async def size_of(store: Store, token: str) -> int | None:
    message = await store.objects.last_on(store.subjects.object(token, _SEAL))
    return codec.decode(_Seal, message.data).size if message else None


def piece_subject(store: Store, token: str, offset: int) -> str:
    """Name a piece by its offset, so it is right whoever uploaded it and however they cut the rest."""
    return store.subjects.object(token, str(offset))


async def seal(store: Store, token: str, size: int) -> None:
    await store.objects.append(store.subjects.object(token, _SEAL), codec.encode(_Seal(size=size)))


async def unseal(store: Store, token: str) -> None:
    await erase(store.objects, store.subjects.object(token, _SEAL))


class Save(WireModel):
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
