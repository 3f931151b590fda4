"""A job on its way to the fleet: the caller's defaults, the checks, and its inputs in messages."""

import getpass
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any
from uuid import uuid4

from meshd.base.kernel_files import current_umask
from meshd.client.code import SCRIPT_SUFFIXES, code_of
from meshd.client.environment import with_environment
from meshd.client.functions import locate
from meshd.client.sending import Parcel
from meshd_protocol import chunks, codec, limits
from meshd_protocol.errors import invalid
from meshd_protocol.job import JobDocument, parse_job

Function = str | Callable[[Any], Any]
_LARGEST_INDEX = 10**15 - 1


class Draft:
    """Checked as it is made, so a mistake costs no connection and no upload. Inputs are read once, later."""

    def __init__(self, fields: Mapping[str, Any], runner_key: str | None = None) -> None:
        given = with_environment({key: value for key, value in fields.items() if value is not None})
        # A set-up often names a file that has been written anew since the last job, such as a model.
        if runner_key and "function" in given and "setup" not in given and "runner_key" not in fields:
            given["runner_key"] = runner_key
        self.parcel = Parcel(given.pop("send", ()), given.pop("stdin", None))
        if self.parcel.references:
            given["send"] = self.parcel.references
        self._fields = _with_defaults(given, sends=bool(self.parcel.paths or self.parcel.references))
        self._inputs = self._fields.get("inputs")
        if self._inputs is not None:
            if isinstance(self._inputs, str | bytes | Mapping) or not isinstance(self._inputs, Iterable):
                raise invalid("inputs: should be a list of values")
            self._fields["inputs"] = []
        codec.check_nesting(self._fields)
        # Through the codec, so that paths and tuples are judged as the leader will see them.
        self.document = parse_job(codec.unpack(codec.pack(self._fields | self.parcel.stand_ins)))
        if self.document.collect and not self.parcel.paths and not self.parcel.references:
            for script in _scripts(self.document):
                self.parcel.add(script)
        if "code" not in self._fields and (code := code_of(self.document, self.parcel.paths)):
            self._fields["code"] = code
        if self.document.model:
            from meshd.serving.sizing import sized_if_here

            model = sized_if_here(self.document.model)
            self._fields["model"] = model.model_dump(exclude_defaults=True)
            self.document = self.document.model_copy(update={"model": model})

    @classmethod
    def for_map(
        cls,
        function: Function,
        inputs: Iterable[Any],
        fields: Mapping[str, Any],
        runner_key: str | None = None,
    ) -> "Draft":
        if fields.get("results", "all") != "all":
            raise invalid("map returns every value, so results has to be 'all'; use submit")
        if taken := {"count", "array", "upload"}.intersection(fields):
            raise invalid(f"map takes its items from its inputs, not from {min(taken)}")
        return cls({**fields, "function": function, **_items(inputs)}, runner_key)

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
        """`delivered` are the fields that the parcel has become."""
        return codec.pack(self._fields | (delivered or {}))


def _items(inputs: Iterable[Any]) -> dict[str, Any]:
    """An item with no input is given its index, so a rising range need not be sent at all."""
    if isinstance(inputs, range) and inputs and 0 <= inputs.start < inputs.stop <= _LARGEST_INDEX:
        if inputs.start == 0 and inputs.step == 1:
            return {"count": inputs.stop}
        return {"array": f"{inputs.start}-{inputs[-1]}:{min(inputs.step, inputs.stop)}"}
    return {"inputs": iter(inputs)}


def _scripts(document: JobDocument) -> list[str]:
    """`collect` moves an item to a scratch folder, where `./run.sh` and `python run.py` should still work."""
    if not document.command or not document.cwd or os.path.realpath(document.cwd) != os.getcwd():
        return []
    program, *arguments = document.command
    words = [program] if "/" in program and not os.path.isabs(program) else arguments[:1]
    return [
        word
        for word in words
        if not os.path.isabs(word)
        and ".." not in word.split("/")
        and os.path.isfile(word)
        and (word == program or word.endswith(SCRIPT_SUFFIXES))
    ]


@cache
def _login_name() -> str | None:
    # A container's user may have no name.
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


def _with_defaults(fields: dict[str, Any], *, sends: bool) -> dict[str, Any]:
    if "user" not in fields and (user := _login_name()):
        fields["user"] = user
    fields.setdefault("umask", current_umask())
    if not sends and not fields.keys() & {"program", "model", "cwd"}:
        try:
            fields["cwd"] = os.getcwd()
        except FileNotFoundError:
            raise invalid("the current directory no longer exists; change to another, or set cwd") from None
    if callable(fields.get("function")):
        fields["function"], root = locate(fields["function"])
        if root and str(root) != fields.get("cwd"):
            env = fields.get("env", {})
            fields["env"] = {
                **env,
                "PYTHONPATH": os.pathsep.join(filter(None, (env.get("PYTHONPATH"), str(root)))),
            }
    return fields
