"""What is installed for an interpreter. As a script it prints that as JSON, or with `digest` only its digest.

Clients and members both use it, so that they agree on when two environments are the very same.
"""

from __future__ import annotations

import hashlib
import os
import site
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# meshd is not in any index under that name, and a runner needs none of it.
OWN_PACKAGES = ("meshd", "meshd_protocol")
_INSTALLERS = ("pip", "uv", "poetry", "pdm")


def site_folders() -> list[str]:
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [each for each in (*user, *site.getsitepackages()) if os.path.isdir(each)]


def digest() -> str:
    """Covers the interpreter's place and version, and each distribution's name and version."""
    names = (name for folder in site_folders() for name in os.listdir(folder))
    listed = sorted(name for name in names if name.endswith((".dist-info", ".egg-info", ".egg-link")))
    return hashlib.sha256(repr([sys.prefix, sys.version_info[:2], listed]).encode()).hexdigest()[:32]


def describe() -> dict[str, Any]:
    """A job's `environment`, and under `local` the folder of each top-level module that no index has."""
    import json
    from importlib import metadata

    packages: dict[str, str | None] = {}
    local: dict[str, str] = {}
    foreign = []
    for found in metadata.distributions(path=site_folders()):
        name = found.metadata["Name"]
        if not name or name.lower() in packages or name in OWN_PACKAGES:
            continue
        origin = json.loads(found.read_text("direct_url.json") or "{}")
        packages[name.lower()] = _requirement(name, found.version, origin)
        if packages[name.lower()] is None:
            local.update(_top_level_modules(found))
        if not (found.read_text("INSTALLER") or "").lower().startswith(_INSTALLERS):
            foreign.append(name)
    obstacle = None
    if os.path.isdir(os.path.join(sys.prefix, "conda-meta")):
        obstacle = "it is a conda environment"
    elif foreign and sys.prefix == sys.base_prefix:
        obstacle = f"pip did not install its packages, such as {min(foreign)}"
    return {
        "version": "{}.{}".format(*sys.version_info),
        "python": sys.executable,
        "digest": digest(),
        "packages": [] if obstacle else sorted(filter(None, packages.values())),
        "obstacle": obstacle,
        "local": local,
    }


def _requirement(name: str, version: str, origin: dict[str, Any]) -> str | None:
    """None for a package from this machine's own files. An index may have a stranger's of that name."""
    url, within = (
        origin.get("url"),
        f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else "",
    )
    if url is None:
        return f"{name}=={version}"
    if "vcs_info" in origin and not url.startswith("file:"):
        return f"{name} @ {origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}{within}"
    return None if url.startswith("file:") else f"{name} @ {url}{within}"


def _top_level_modules(distribution: Any) -> dict[str, str]:
    from importlib.util import find_spec

    files = [str(each) for each in distribution.files or ()]
    names = {*(distribution.read_text("top_level.txt") or "").split()}
    names.update(each.split("/")[0].partition(".")[0] for each in files if each.endswith((".py", ".so")))
    for path_file in (each for each in files if each.endswith(".pth")):
        for folder in filter(os.path.isdir, distribution.locate_file(path_file).read_text().splitlines()):
            inside = os.listdir(folder)
            names.update(each for each in inside if os.path.isfile(os.path.join(folder, each, "__init__.py")))
            names.update(each[:-3] for each in inside if each.endswith(".py") and each != "setup.py")
    found = {}
    for name in sorted(name for name in names if name.isidentifier() and not name.startswith("__editable__")):
        if spec := find_spec(name):
            place = next(iter(spec.submodule_search_locations or ()), spec.origin)
            found.update({name: os.path.dirname(place)} if place else {})
    return found


if __name__ == "__main__":
    import json

    print(digest() if sys.argv[1:] == ["digest"] else json.dumps(describe()))
