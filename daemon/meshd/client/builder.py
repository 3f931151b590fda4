"""Builds a job's document from what the caller gave: adds defaults, checks it, and packs its inputs."""

import getpass
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, reduce
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import uuid4

from meshd.base.system_files import current_umask
from meshd.client.code import SCRIPT_SUFFIXES, code_of
from meshd.client.upload import FileBundle
from meshd_protocol import chunks, codec, limits
from meshd_protocol.errors import invalid
from meshd_protocol.job import JobDocument, parse_job

Function = str | Callable[[Any], Any]
_MAX_INDEX = 10**15 - 1
# Variables that `export_env` leaves out: the bus's credentials, a daemon's settings, and an item's own job.
_WITHHELD = ("NATS_", "MESHD_")


class JobBuilder:
    """One job before it is submitted: its checked `document`, and the `files` that go with it.

    The constructor checks it, so a mistake costs no connection and no upload. `uploads` reads the inputs.
    """

    def __init__(self, fields: Mapping[str, Any], runner_key: str | None = None) -> None:
        given = with_environment({key: value for key, value in fields.items() if value is not None})
        # A set-up often names a file that has been written anew since the last job, such as a model.
        if runner_key and "function" in given and "setup" not in given and "runner_key" not in fields:
            given["runner_key"] = runner_key
        self.files = FileBundle(
            given.pop("send", ()), given.pop("stdin", None), scratch=given.pop("scratch", False)
        )
        if self.files.references:
            given["send"] = self.files.references
        has_cwd = "cwd" in given
        self._fields = _with_defaults(given, sends=self.files.sends)
        self._inputs = self._fields.get("inputs")
        if self._inputs is not None:
            if isinstance(self._inputs, str | bytes | Mapping) or not isinstance(self._inputs, Iterable):
                raise invalid("inputs: should be a list of values")
            self._fields["inputs"] = []
        codec.check_nesting(self._fields)
        # Through the codec, so that paths and tuples are judged as the leader will see them.
        self.document = parse_job(codec.unpack(codec.pack(self._fields | self.files.placeholders)))
        if self.document.collect and not self.files.sends:
            for script in _scripts_to_send(self.document):
                self.files.add(script)
        if "code" not in self._fields and (code := code_of(self.document, self.files.paths)):
            self._fields["code"] = code
        elif self.document.function and self.document.runs_in_cwd and not has_cwd and "code" not in given:
            # None of its code lies in the caller's folder.
            self._fields.setdefault("cwd_optional", True)
        if self.document.model:
            from meshd.serving.sizing import sized_if_here

            model = sized_if_here(self.document.model)
            self._fields["model"] = model.model_dump(exclude_defaults=True)
            self.document = self.document.model_copy(update={"model": model})

    def uploads(self) -> Iterator[bytes]:
        """The upload requests to send before `packed()`. There are none when the inputs fit the document."""
        if self._inputs is None:
            return
        rest, held, size = chunks.cut(self._inputs), [], 0
        for chunk in rest:
            held.append(chunk)
            size += len(chunk.data)
            if size > limits.INPUT_BYTES:
                break
        else:
            self._fields["inputs"] = [value for chunk in held for value in codec.unpack(chunk.data)]
            return
        del self._fields["inputs"]
        upload = self._fields["upload"] = uuid4().hex
        for chunk in chain(held, rest):
            # The chunk is packed already. It takes the place of the last byte, which is the nil.
            yield codec.pack({"upload": upload, "offset": chunk.start, "inputs": None})[:-1] + chunk.data

    def packed(self, delivered: dict[str, Any] | None = None) -> bytes:
        """The document to submit. `delivered` are the fields that name the uploaded `files`."""
        return codec.pack(self._fields | (delivered or {}))


def map_fields(function: Function, inputs: Iterable[Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    if fields.get("results", "all") != "all":
        raise invalid("map returns every value, so results has to be 'all'; use submit")
    if taken := {"count", "array", "upload"}.intersection(fields):
        raise invalid(f"map takes its items from its inputs, not from {min(taken)}")
    return {**fields, "function": function, **_item_fields(inputs)}


def _item_fields(inputs: Iterable[Any]) -> dict[str, Any]:
    """The fields for a map's items. A rising range goes as indexes: an item with no input gets its index."""
    if isinstance(inputs, range) and inputs and 0 <= inputs.start < inputs.stop <= _MAX_INDEX:
        if inputs.start == 0 and inputs.step == 1:
            return {"count": inputs.stop}
        return {"array": f"{inputs.start}-{inputs[-1]}:{min(inputs.step, inputs.stop)}"}
    return {"inputs": iter(inputs)}


def _scripts_to_send(document: JobDocument) -> list[str]:
    """The script that the command names by a relative path, if there is one."""
    # `collect` moves an item to a scratch folder, where `./run.sh` and `python run.py` should still work.
    if not document.command or not document.cwd or os.path.realpath(document.cwd) != os.getcwd():
        return []
    program, *arguments = document.command
    words = [program] if "/" in program and not os.path.isabs(program) else arguments[:1]
    inside = (word for word in words if not os.path.isabs(word) and ".." not in word.split("/"))
    scripts = (word for word in inside if word == program or word.endswith(SCRIPT_SUFFIXES))
    return list(filter(os.path.isfile, scripts))


@cache
def login_name() -> str | None:
    # A container's user may have no name.
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


def _with_defaults(fields: dict[str, Any], *, sends: bool) -> dict[str, Any]:
    if "user" not in fields and (user := login_name()):
        fields["user"] = user
    fields.setdefault("umask", current_umask())
    if not sends and not fields.keys() & {"program", "model", "cwd"}:
        try:
            fields["cwd"] = os.getcwd()
        except FileNotFoundError:
            raise invalid("the current directory no longer exists; change to another, or set cwd") from None
    if callable(fields.get("function")):
        fields["function"], root = _import_name(fields["function"])
        if root and str(root) != fields.get("cwd"):
            env = fields.get("env", {})
            path = os.pathsep.join(filter(None, (env.get("PYTHONPATH"), str(root))))
            fields["env"] = {**env, "PYTHONPATH": path}
    return fields


def with_environment(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces `export_env` by the variables that it stands for. Those of `env` win."""
    fields = dict(fields)
    given = fields.get("env") or {}
    if fields.pop("export_env", False) and isinstance(given, Mapping):
        own = {name: value for name, value in os.environ.items() if name and not name.startswith(_WITHHELD)}
        if "cwd" in fields or not _is_cwd(own.get("PWD", "")):
            own.pop("PWD", None)
        fields["env"] = own | dict(given)
    return fields


def _is_cwd(path: str) -> bool:
    try:
        return os.path.samefile(path, ".")
    except OSError:
        return False


def _import_name(function: Callable[..., Any]) -> tuple[str, Path | None]:
    """A function's `module:callable` name, and the folder to import it from unless it is installed."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", "")
    found: Any = reduce(lambda holder, part: getattr(holder, part, None), name.split("."), module)
    if module is None or found != function:
        raise invalid(f"members cannot import {function!r}; pass a function from the top level of a module")
    file = getattr(module, "__file__", None)
    if module.__name__ == "__main__" and not (file and file.endswith(".py")):
        raise invalid(f"members cannot import {name} from an interactive session; move it to a module")
    _refuse_recursion(module)
    module_name = module.__spec__.name if module.__spec__ else Path(file or module.__name__).stem
    if file is None:
        return f"{module_name}:{name}", None
    path = Path(os.path.abspath(file))
    depth = module_name.count(".")
    root = path.parents[depth + 1 if path.stem == "__init__" else depth]
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    return f"{module_name}:{name}", None if any(map(root.is_relative_to, installed)) else root


def _refuse_recursion(module: ModuleType) -> None:
    """Refuses a script that submits while a runner imports it, which would repeat without end."""
    if "MESHD_JOB" in os.environ and getattr(module.__spec__, "_initializing", False):
        fix = "put that under `if __name__ == '__main__':`"
        raise invalid(f"{module.__name__} submits a job as it is imported; {fix}")
