"""Finds the caller's own modules that a function or a value needs, and packs them to travel with it.

A module is the caller's own unless it is part of Python or was installed. A package travels whole.
"""

import hashlib
import io
import json
import os
import re
import sys
import sysconfig
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from importlib.util import find_spec

from meshd.client.upload import Blob
from meshd.runner import installed
from meshd.runner.contents import MANIFEST
from meshd_protocol.errors import over_limit
from meshd_protocol.limits import MIB
from meshd_protocol.units import format_size

_MAX_BYTES, _MAX_FILES = 256 * MIB, 20_000
# A larger file in a package is taken for data, which is not for every function to carry along.
_MAX_DATA_BYTES = MIB
_CODE = (".py", ".so")
_IMPORT = re.compile(r"from[ \t]+([\w.]+)[ \t]+import\b|import[ \t]+([\w., \t]+)")
# For this long, files are taken to be as they were. A module that is reloaded is noticed at once.
_UNCHANGED_SECONDS = 1.0


class OwnModules:
    """`always` has the folders of the editable packages, by name. They travel with everything."""

    def __init__(self, always: Mapping[str, str]) -> None:
        self._always = always
        self._loaded_count = 0
        self._loaded: dict[bytes, str] = {}
        self._archives: dict[tuple[str, ...], tuple[float, object, object, Blob | None]] = {}

    @cached_property
    def _installed(self) -> tuple[str, ...]:
        paths = [sysconfig.get_path("stdlib"), *installed.site_folders()]
        return tuple(os.path.join(each, "") for each in paths)

    def named_in(self, pickled: bytes) -> list[str]:
        """The loaded modules of the caller's whose names are in a pickle. It may find too many."""
        if self._loaded_count != len(sys.modules):
            self._loaded_count = len(sys.modules)
            tops = {name.partition(".")[0] for name in list(sys.modules)}
            self._loaded = {name.encode(): name for name in sorted(tops) if self.root_of(name)}
        return [name for text, name in self._loaded.items() if text in pickled]

    def root_of(self, name: str) -> str | None:
        """The folder that a top-level module is imported from, if it is the caller's own."""
        if name in self._always:
            return self._always[name]
        if name in installed.OWN_PACKAGES or name in sys.stdlib_module_names or name.startswith("_meshd"):
            return None
        try:
            spec = None if name == "__main__" else find_spec(name)
        except (ImportError, ValueError):
            return None
        place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
        if not place or not os.path.exists(place) or os.path.basename(place).partition(".")[0] != name:
            return None
        place = os.path.abspath(place)
        return None if place.startswith(self._installed) or "-packages/" in place else os.path.dirname(place)

    def archive(self, names: Iterable[str]) -> Blob | None:
        """These modules, and those of the caller's that they import. None if there are none."""
        if not (key := (*names, *self._always)):
            return None
        specs = [id(getattr(sys.modules.get(name), "__spec__", None)) for name in key]
        made, earlier_specs, earlier_files, blob = self._archives.get(key, (0, None, None, None))
        if earlier_specs != specs or time.monotonic() > made + _UNCHANGED_SECONDS:
            files = self._files(key)
            if files != earlier_files:
                blob = _packed(files) if files else None
            self._archives[key] = time.monotonic(), specs, files, blob
        return blob

    def _files(self, names: Iterable[str]) -> dict[tuple[str, str], dict[str, tuple[int, int]]]:
        """By top-level name and folder, each file's time of change and size."""
        found: dict[tuple[str, str], dict[str, tuple[int, int]]] = {}
        waiting, seen, count, size = sorted(names), set(names), 0, 0
        for name in waiting:
            for path, status in _files_of(root, name) if (root := self.root_of(name)) else ():
                assert root is not None
                found.setdefault((name, root), {})[os.path.relpath(path, root)] = (
                    status.st_ctime_ns,
                    status.st_size,
                )
                count, size = count + 1, size + status.st_size
                if count > _MAX_FILES or size > _MAX_BYTES:
                    limit = f"{_MAX_FILES:,} files or {format_size(_MAX_BYTES)}"
                    raise over_limit(
                        f"with {name} in {root}, your own modules are over {limit}; move its data out"
                    )
                new = _imports_in(path, status.st_ctime_ns) - seen if path.endswith(".py") else set()
                waiting += sorted(new)
                seen |= new
        return found


@lru_cache(maxsize=_MAX_FILES)
def _imports_in(path: str, _changed: int) -> set[str]:
    """The top-level names that a file imports, and perhaps a few more. Parsing a large package is slow."""
    with open(path, encoding="utf-8", errors="replace") as file:
        statements = _IMPORT.findall(file.read())
    listed = (each for one, several in statements for each in (one or several).split(","))
    return {found[0] for each in listed if (found := re.match(r"\w+", each.strip()))}


def _files_of(root: str, name: str) -> Iterator[tuple[str, os.stat_result]]:
    package = os.path.join(root, name)
    single = [each for each in os.listdir(root) if each.startswith(f"{name}.") and each.endswith(_CODE)]
    # A folder with no `__init__.py` may be no package at all, but the caller's data under a common name.
    with_data = os.path.isfile(os.path.join(package, "__init__.py"))
    for above, folders, files in [(root, [], single)] if single and not with_data else os.walk(package):
        folders[:] = sorted(each for each in folders if not each.startswith(".") and each != "__pycache__")
        for path in (os.path.join(above, each) for each in sorted(files) if not each.startswith(".")):
            if (with_data or path.endswith(_CODE)) and os.path.isfile(path):
                status = os.stat(path)
                if path.endswith(_CODE) or status.st_size <= _MAX_DATA_BYTES:
                    yield path, status


def _packed(files: dict[tuple[str, str], dict[str, tuple[int, int]]]) -> Blob:
    """A zip whose bytes follow from the files' contents alone, so that the same modules are sent once."""
    buffer, manifest = io.BytesIO(), {}
    with zipfile.ZipFile(buffer, "w") as archive:
        for (name, root), paths in files.items():
            for path in paths:
                with open(os.path.join(root, path), "rb") as file:
                    archive.writestr(zipfile.ZipInfo(path), file.read())
            entries = map(archive.getinfo, paths)
            manifest[name] = root, {each.filename: (each.file_size, each.CRC) for each in entries}
        archive.writestr(zipfile.ZipInfo(MANIFEST), json.dumps(manifest))
    return Blob(hashlib.sha256(buffer.getbuffer()).hexdigest(), buffer.getvalue())
