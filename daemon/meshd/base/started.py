"""Notes what a service started with, so that `install` and `doctor` can tell whether it is out of date."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import meshd_protocol
from meshd.base.paths import UNITS

CODE = "meshd"
_RECORD = "started-with.json"


def record_start(run_folder: Path, unit: str, files: Iterable[Path]) -> None:
    units = UNITS / f"{unit}.service", UNITS / f"{unit}.service.d/install.conf"
    names = [CODE, *(str(path.absolute()) for path in (*files, *units))]
    (run_folder / _RECORD).write_text(json.dumps({name: _digest(name) for name in names}))


def changed_since_start(run_folder: Path) -> list[str]:
    """The files that have changed under a running service, and `CODE` if meshd itself has."""
    try:
        recorded = json.loads((run_folder / _RECORD).read_text())
    except FileNotFoundError:
        return [CODE]
    return [name for name, digest in recorded.items() if _digest(name) != digest]


def _digest(name: str) -> str:
    # The version's number does not tell two builds apart.
    packages = Path(__file__).parents[1], Path(meshd_protocol.__file__).parent
    paths = (
        [path for each in packages for path in sorted(each.rglob("*.py"))] if name == CODE else [Path(name)]
    )
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError:
            return ""
    return digest.hexdigest()
