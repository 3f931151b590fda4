"""Sent content in the store, under its SHA-256."""

from meshd.store.erasing import erase
from meshd.store.streams import Store
from meshd_protocol import codec
from meshd_protocol.models import Count, Wire

_SEAL = "whole"


class _Seal(Wire):
    """Marks sent content as present. The leader adds it once the pieces have given the hash."""

    v: int = 1
    size: Count


async def size_of(store: Store, sha256: str) -> int | None:
    message = await store.objects.last_on(store.subjects.object(sha256, _SEAL))
    return codec.decode(_Seal, message.data).size if message else None


def piece_subject(store: Store, sha256: str, offset: int) -> str:
    """Name a piece by its offset, so it is right whoever uploaded it and however they cut the rest."""
    return store.subjects.object(sha256, str(offset))


async def seal(store: Store, sha256: str, size: int) -> None:
    await store.objects.append(store.subjects.object(sha256, _SEAL), codec.encode(_Seal(size=size)))


async def unseal(store: Store, sha256: str) -> None:
    await erase(store.objects, store.subjects.object(sha256, _SEAL))
