"""Builds a job's document from what the caller gave: adds defaults, checks it, and packs its inputs."""

import io
import os
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import reduce
from itertools import chain, repeat
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import uuid4

from meshd.base.system_files import current_umask
from meshd.client.code import SCRIPT_SUFFIXES, code_of
from meshd.client.discovery import login_name
from meshd.client.environment import with_python_environment
from meshd.client.pickling import Pickler
from meshd.client.upload import FileBundle
from meshd.runner import objects
from meshd_protocol import chunks, codec, limits
from meshd_protocol.errors import invalid, over_limit
from meshd_protocol.job import JobDocument, parse_job
from meshd_protocol.resources import Needs

Function = str | Callable[[Any], Any]
_MAX_OBJECTS = 2000
_MAX_INDEX = 10**15 - 1
# Variables that `export_env` leaves out: the bus's credentials, a daemon's settings, and an item's own job.
_WITHHELD = ("NATS_", "MESHD_")


class JobBuilder:
    """One job before it is submitted: its checked `document`, and the `files` that go with it.

    The constructor checks it, so a mistake costs no connection and no upload. `uploads` reads the inputs.
    """

    def __init__(self, fields: Mapping[str, Any], runner_key: str | None = None) -> None:
        given = with_environment({key: value for key, value in fields.items() if value is not None})
        given, editable = with_python_environment(with_needs(given))
        self.pickler = Pickler(editable)
        # A set-up often names a file that has been written anew since the last job, such as a model.
        if runner_key and "function" in given and "setup" not in given and "runner_key" not in fields:
            given["runner_key"] = runner_key
        self.files = FileBundle(
            given.pop("send", ()), given.pop("stdin", None), scratch=given.pop("scratch", False)
        )
        if self.files.references:
            given["send"] = self.files.references
        has_cwd = "cwd" in given
        self._add_function(given)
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
        travels = self.document.function and (self.document.callable or self._ships_function)
        if "code" not in self._fields and not travels and (code := code_of(self.document, self.files.paths)):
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
        rest, held, size = chunks.cut(self._marked(self._inputs)), [], 0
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
        named = sorted({each.sha256 for each in self.files.blobs} - {self.document.modules})
        if len(named) > _MAX_OBJECTS:
            raise over_limit(f"over {_MAX_OBJECTS:,} inputs are large; give them to map as an iterator")
        objects = {"objects": [*self.document.objects, *named]} if named else {}
        return codec.pack(self._fields | objects | (delivered or {}))

    def _add_function(self, fields: dict[str, Any]) -> None:
        """Names or pickles the function, and packs the caller's modules that the job needs."""
        function, names = fields.get("function"), []
        self._ships_function = function == objects.CALLS
        if function is not None:
            fields.setdefault("pickled", True)
        if callable(function):
            name, root = _import_name(function, sets_up="setup" in fields)
            fields["function"] = name or _label(function)
            top = fields["function"].partition(":")[0].partition(".")[0]
            if name is None:
                fields["callable"] = self.pickler.mark(function, self.files.blobs)
            elif self.pickler.modules.root_of(top):
                names, self._ships_function = [top], True
            elif root:
                env = fields.get("env", {})
                fields["env"] = {
                    **env,
                    "PYTHONPATH": os.pathsep.join(filter(None, (env.get("PYTHONPATH"), str(root)))),
                }
        if archive := self.pickler.modules.archive(names):
            self.files.blobs.append(archive)
            fields["modules"] = archive.sha256

    def _marked(self, inputs: Iterable[Any]) -> Iterable[Any]:
        # One pass in C settles it for a list of numbers.
        if not self.document.pickled or (type(inputs) is list and {int, float}.issuperset(map(type, inputs))):
            return inputs
        return map(self.pickler.input, inputs, repeat(self.files.blobs))


def with_needs(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Moves keywords such as `gpus` into `needs`."""
    needs = {name: value for name, value in fields.items() if name in Needs.model_fields}
    rest = {name: value for name, value in fields.items() if name not in needs}
    return rest | {"needs": {**rest.get("needs", {}), **needs}} if needs else rest


def map_fields(function: Function, inputs: Iterable[Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    if fields.get("results", "all") != "all":
        raise invalid("map returns every value, so results has to be 'all'; use submit")
    if taken := {"count", "array", "upload", "open"}.intersection(fields):
        raise invalid(f"map takes its items from its inputs, not from {min(taken)}")
    return {**fields, "function": function, **_item_fields(inputs)}


def _item_fields(inputs: Iterable[Any]) -> dict[str, Any]:
    """The fields for a map's items. A rising range goes as indexes: an item with no input gets its index."""
    if isinstance(inputs, range) and inputs and 0 <= inputs.start < inputs.stop <= _MAX_INDEX:
        if inputs.start == 0 and inputs.step == 1:
            return {"count": inputs.stop}
        return {"array": f"{inputs.start}-{inputs[-1]}:{min(inputs.step, inputs.stop)}"}
    if type(inputs) is list:
        return {"inputs": inputs}
    if isinstance(inputs, Sized | io.IOBase):
        return {"inputs": iter(inputs)}
    return {"open": True}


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


def _with_defaults(fields: dict[str, Any], *, sends: bool) -> dict[str, Any]:
    if "user" not in fields and (user := login_name()):
        fields["user"] = user
    fields.setdefault("umask", current_umask())
    if not sends and not fields.keys() & {"program", "model", "cwd"}:
        try:
            fields["cwd"] = os.getcwd()
        except FileNotFoundError:
            raise invalid("the current directory no longer exists; change to another, or set cwd") from None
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


def _label(function: object) -> str:
    """What a pickled function is called in tables. It has the form of a name to import."""
    function = getattr(function, "func", function)
    named = function if hasattr(function, "__name__") else type(function)
    module, name = (re.sub(r"[^\w.]", "", str(getattr(named, key, ""))) for key in ("__module__", "__name__"))
    return f"{module.strip('.') or 'pickled'}:{name if name.isidentifier() else 'function'}"


def _import_name(function: Callable[..., Any], *, sets_up: bool) -> tuple[str | None, Path | None]:
    """A function's `module:callable` name, and the folder to import it from unless it is installed.

    The name is None for one that has to be pickled. A script's own are, unless the script has a `setup`.
    """
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", "")
    found: Any = reduce(lambda holder, part: getattr(holder, part, None), name.split("."), module)
    file = getattr(module, "__file__", None)
    importable = module is not None and found is function
    if module and module.__name__ == "__main__":
        importable &= bool(file and file.endswith(".py")) and callable(getattr(module, "setup", None))
    if not (module and importable):
        if sets_up:
            raise invalid(f"setup is for a function of a module; let {function!r} refer to the value itself")
        return None, None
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
