"""The file of a backup: a zip archive of each stream's snapshot, and a manifest."""

import contextlib
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from meshd.bus.stream import Stream
from meshd.store.copies import load_stream, save_stream
from meshd.store.streams import Store, delete
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.journal import STORE_VERSION
from meshd_protocol.limits import KIB
from meshd_protocol.models import WireModel, validate

_MANIFEST, _MAX_MANIFEST_BYTES = "manifest.json", 64 * KIB
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError, OSError, MeshdError)


class BackupManifest(WireModel):
    v: int = STORE_VERSION
    fleet: str
    # By role, each stream's state when its copy began.
    streams: dict[str, dict[str, int]]


class BackupWriter:
    def __init__(self, archive: zipfile.ZipFile, fleet: str) -> None:
        self._archive = archive
        self.manifest = BackupManifest(fleet=fleet, streams={})

    async def add(self, stream: Stream) -> None:
        with self._archive.open(stream.role, "w", force_zip64=True) as entry:
            self.manifest.streams[stream.role] = await save_stream(stream, entry)


def check_new(path: Path) -> None:
    # Or a `backup` typed for a `restore` would put an empty fleet in place of the last good copy.
    if os.path.lexists(path):
        raise invalid(f"{path} exists, and backup never overwrites; name another file")
    if not os.access(path.parent, os.W_OK):
        raise invalid(f"{path}: its folder does not exist, or you cannot write there")


@contextlib.contextmanager
def writing(path: Path, fleet: str) -> Iterator[BackupWriter]:
    """The file appears only once it is whole and on the disk. Only its owner can read it."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".meshd-backup-") as folder:
        (draft := Path(folder, "draft")).touch(0o600)
        with draft.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                yield (writer := BackupWriter(archive, fleet))
                archive.writestr(_MANIFEST, writer.manifest.model_dump_json())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def verified(path: Path, store: Store) -> BackupManifest:
    """Reads all of the file, and raises unless it is a whole backup that this store can take."""
    if not path.is_file():
        raise invalid(f"{path}: there is no such file")
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            with archive.open(_MANIFEST) as entry:
                manifest = validate(BackupManifest, codec.load_json(entry.read(_MAX_MANIFEST_BYTES)))
            named = set(archive.namelist()) & manifest.streams.keys()
            whole = named >= {each.role for each in store.streams} and archive.testzip() is None
        except _DAMAGE:
            whole = False
    if not whole:
        raise invalid(f"{path} is cut short, damaged, or not from `meshd backup`; use another copy")
    if manifest.v > STORE_VERSION:
        raise invalid(
            f"{path} has format version {manifest.v} and this meshd knows {STORE_VERSION}; upgrade it"
        )
    if manifest.fleet != store.subjects.fleet:
        fleets = f"of the fleet {manifest.fleet!r}, and this one is {store.subjects.fleet!r}"
        raise invalid(f"{path} is a backup {fleets}; restore it into a fleet of the same name")
    return manifest


async def replace_streams(store: Store, path: Path, manifest: BackupManifest, replicas: int) -> None:
    """Puts the file's streams in place of those of a closed store."""
    with zipfile.ZipFile(path) as archive:
        for stream in store.streams:
            await delete(stream)
        for stream in store.streams:
            with archive.open(stream.role) as entry:
                await load_stream(stream, entry, manifest.streams[stream.role], replicas)
