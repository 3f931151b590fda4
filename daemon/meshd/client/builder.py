"""Builds a job's document from what the caller gave: adds defaults, checks it, and packs its inputs."""

import contextlib
import io
import os
import re
import shlex
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from copy import copy
from functools import reduce
from itertools import chain, repeat
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import uuid4

from meshd.base.system_files import current_umask
from meshd.client.bundle import FileBundle, current_folder, first_items
from meshd.client.code import SCRIPT_SUFFIXES, code_of
from meshd.client.connection import Connection, JobProxy
from meshd.client.discovery import login_name
from meshd.client.environment import with_python_environment
from meshd.client.items import items_for_files
from meshd.client.pickling import Pickler
from meshd.runner import objects, template
from meshd_protocol import chunks, codec, limits
from meshd_protocol.answers import JobCode
from meshd_protocol.errors import invalid, over_limit
from meshd_protocol.job import JobDocument, parse_job
from meshd_protocol.models import validate
from meshd_protocol.ranges import Ranges
from meshd_protocol.resources import Needs

Function = str | Callable[[Any], Any]
_MAX_OBJECTS = 2000
_JOB_FIELDS = ("after", "after_any", "after_each", "gather")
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
        self.files = FileBundle(given.pop("send", ()), given.pop("stdin", None), given.pop("exclude", ()))
        if self.files.references:
            given["send"] = self.files.references
        self._has_cwd = "cwd" in given
        self._add_function(given)
        self._fields = _with_defaults(given, sends=self.files.sends or given.get("scratch") is True)
        self._inputs = self._fields.get("inputs")
        if self._inputs is not None:
            if isinstance(self._inputs, str | bytes | Mapping) or not isinstance(self._inputs, Iterable):
                raise invalid("inputs: should be a list of values")
            self._fields["inputs"] = []
        # Names are looked up once there is a fleet to ask.
        self.named_jobs = {name: self._fields[name] for name in _JOB_FIELDS if name in self._fields}
        self._fields |= {name: _with_each_job(jobs, _id_or_any) for name, jobs in self.named_jobs.items()}
        codec.check_nesting(self._fields)
        self.document = self._checked()
        if not self.document.after_each:
            self._check_placeholders()
            self._add_code()
        if self.document.model:
            from meshd.serving.sizing import sized_if_here

            token = self.document.hub_token or self.document.env.get("HF_TOKEN")
            model, token = sized_if_here(self.document.model, token)
            self._fields |= {"model": model.model_dump(exclude_defaults=True)} | (
                {"hub_token": token} if token else {}
            )
            self.document = self._checked()

    async def look_up_jobs(self, connection: Connection) -> None:
        """Fills in what depends on the jobs that this one comes after. Call it before `files.deliver`."""
        self._fields |= await with_job_ids(connection, self.named_jobs)
        if self.document.after_each:
            earlier = JobProxy(connection, self._fields["after_each"])
            if validate(JobCode, await earlier.call("code")).keeps_files and not self.document.in_scratch:
                self._fields["scratch"] = True
                self.document = self._checked()
            if self.files.templates:
                self.files.items = await items_for_files(earlier)
            self._add_code()

    def items(self) -> Iterator[tuple[int, Any]]:
        """Each item's index and input. Like `uploads`, it uses up the inputs."""
        if self._inputs is not None:
            return enumerate(self._inputs)
        return ((index, index) for index in self.document.indexes.of(Ranges.span(0, self.document.total)))

    def uploads(self) -> Iterator[bytes]:
        """The upload requests to send before `packed()`. There are none when the inputs fit the document."""
        if self.files.templates and not self.document.after_each:
            self._read_items()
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

    def _checked(self) -> JobDocument:
        # Through the codec, so that paths and tuples are judged as the leader will see them.
        return parse_job(codec.unpack(codec.pack(self._fields | self.files.placeholders)))

    def _check_placeholders(self) -> None:
        if self.files.templates and (not self.document.has_items or self.document.upload):
            path = self.files.templates[0][:200]
            raise invalid(
                f"send: {path!r}: No such file or directory; placeholders go with inputs or indexes"
            )

    def _read_items(self) -> None:
        # An iterator may yield one object again and again, changed.
        self.files.items = first_items((index, copy(value)) for index, value in self.items())
        if self._inputs is not None:
            self._inputs = [value for _, value in self.files.items]

    def _add_code(self) -> None:
        """Takes the command's script along if it is not sent, and notes the code that members must have."""
        document = self.document
        among_others = document.collect or document.has_own_files or document.gather
        if among_others and not (self.files.paths or self.files.references):
            for script in _scripts_to_send(document):
                self.files.add(script)
        travels = document.function and (document.callable or self._ships_function)
        if "code" in self._fields:
            return
        if not travels and (code := code_of(document, self.files.paths)):
            self._fields["code"] = code
        elif document.function and document.runs_in_cwd and not self._has_cwd:
            # None of its code lies in the caller's folder.
            self._fields.setdefault("cwd_optional", True)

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


async def with_job_ids(connection: Connection, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the fields that name jobs, with an id in place of each name or handle."""
    named, ids = {name: fields[name] for name in _JOB_FIELDS if name in fields}, {}
    for jobs in named.values():
        for each in jobs if isinstance(jobs, list | tuple) else [jobs]:
            if isinstance(each, str):
                ids[each] = await connection.find_job(each)

    def id_of(job: object) -> object:
        return ids[job] if isinstance(job, str) else _id_or_any(job)

    return {name: _with_each_job(jobs, id_of) for name, jobs in named.items()}


def _with_each_job(jobs: object, change: Callable[[object], object]) -> object:
    return list(map(change, jobs)) if isinstance(jobs, list | tuple) else change(jobs)


def _id_or_any(job: object) -> object:
    return 1 if isinstance(job, str) else getattr(job, "id", job)


def with_needs(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Moves keywords such as `gpus` into `needs`."""
    needs = {name: value for name, value in fields.items() if name in Needs.model_fields}
    rest = {name: value for name, value in fields.items() if name not in needs}
    return rest | {"needs": {**rest.get("needs", {}), **needs}} if needs else rest


def map_fields(function: Function, inputs: Iterable[Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    if fields.get("results", "all") != "all":
        raise invalid("map returns every value, so results has to be 'all'; use submit")
    if taken := {"count", "array", "upload", "open", "after_each"}.intersection(fields):
        raise invalid(f"map takes its items from its inputs, not from {min(taken)}")
    items = _item_fields(inputs)
    if "open" in items and template.names_in(list(map(str, fields.get("send") or ()))):
        # Each item's files are uploaded before the job starts.
        items = {"inputs": iter(inputs)}
    return {**fields, "function": function, **items}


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
    command = document.command
    if command and document.shell:
        with contextlib.suppress(ValueError):
            command = shlex.split(" ".join(command))
    if not command or (document.cwd and os.path.realpath(document.cwd) != os.getcwd()):
        return []
    program, *arguments = command
    words = [program] if "/" in program and not os.path.isabs(program) else arguments[:1]
    inside = (word for word in words if not os.path.isabs(word) and ".." not in word.split("/"))
    scripts = (word for word in inside if word == program or word.endswith(SCRIPT_SUFFIXES))
    return list(filter(os.path.isfile, scripts))


def _with_defaults(fields: dict[str, Any], *, sends: bool) -> dict[str, Any]:
    if "user" not in fields and (user := login_name()):
        fields["user"] = user
    fields.setdefault("umask", current_umask())
    if not sends and not fields.keys() & {"program", "model", "cwd"}:
        fields["cwd"] = current_folder()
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
