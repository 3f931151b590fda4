"""The process that downloads a model into a cache. `member/exec/helpers.py` has its arguments.

The hub's own downloader starts a file anew in each process, and a replica may be stopped at any time.
"""

import fcntl
import hashlib
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from meshd.serving.cache import ModelCache
from meshd.serving.sizing.hub import HubFolder
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.placement import ModelSpec

# In a row, with no byte gained. The pause between them doubles from a second.
_MAX_FAILURES = 6


def fetch(
    cache: ModelCache, model: ModelSpec, token: str | None, limit: int, show: Callable[[int], None]
) -> Path:
    """Returns the model's folder. `show` is told how many of its bytes are here."""
    # One download at a time, so that no room is counted twice.
    with cache.lock_file(cache.root / "fetching") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not cache.use(model):
            hub, done = HubFolder(model, token), 0
            needed = hub.needed()
            cache.make_room(model, sum(needed.values()), limit)
            for name, size in needed.items():
                if not (target := cache.folder(model) / name).exists():
                    _download(hub, name, target, lambda here: show(done + here))  # noqa: B023
                done += size
            cache.complete(model)
    return cache.folder(model)


def _download(hub: HubFolder, name: str, target: Path, show: Callable[[int], None]) -> None:
    described = hub.files[name]
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{described.blob_id}.part")
    with partial.open("a+b") as file:
        failures = itertools.count(1)
        while (here := file.tell()) < described.size:
            try:
                for piece in hub.read(name, here, described.size):
                    file.write(piece)
                    show(file.tell())
            except MeshdError as error:
                failures = itertools.count(0) if file.tell() > here else failures
                if error.code != ErrorCode.UNAVAILABLE or (count := next(failures)) == _MAX_FAILURES:
                    raise
                time.sleep(2**count / 2)
        file.seek(0)
        os.fsync(file.fileno())
        # A small file is known by its name in git.
        start = hashlib.sha256() if described.lfs else hashlib.sha1(b"blob %d\0" % described.size)
        digest = hashlib.file_digest(file, lambda: start).hexdigest()
    if digest != (described.lfs.sha256 if described.lfs else described.blob_id):
        partial.unlink()
        raise invalid(f"{name} was damaged on its way; submit the job again")
    partial.rename(target)


def _answer(request: dict[str, Any], progress: int) -> dict[str, str]:
    cache, model = ModelCache(Path(request["cache"])), ModelSpec(**request["model"])
    try:
        folder = fetch(
            cache, model, request["token"], request["limit"], lambda done: os.ftruncate(progress, done)
        )
    except (MeshdError, OSError) as error:
        return {"error": f"{model.path} cannot be fetched: {error}"}
    return {"path": str(folder)}


if __name__ == "__main__":
    # Items run under other accounts. A person's own cache is closed by its folder.
    os.umask(0o022)
    with open(int(sys.argv[1])) as asked, open(int(sys.argv[2]), "w") as answer:
        json.dump(_answer(json.load(asked), sys.stdout.fileno()), answer)
