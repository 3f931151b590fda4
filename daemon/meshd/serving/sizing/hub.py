"""A model's files on the Hugging Face hub, read by ranges so that sizing downloads only their headers."""

import contextlib
import io
import posixpath
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

import httpx2
from huggingface_hub import HfApi, RepoFile, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from meshd.serving.sizing import vllm
from meshd_protocol.errors import ErrorCode, MeshdError, forbidden, invalid
from meshd_protocol.limits import MIB
from meshd_protocol.placement import ModelSpec

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_TIMEOUT_SECONDS = 30
# Beside its weights, vLLM reads a model's settings, its tokenizer and perhaps its code.
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_OTHER_FORMATS = ("original/", "onnx/", "openvino/", "coreml/", "metal/")
_MAX_CHOICES = 12


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            fix = "check its name; a private or gated one needs your token, from HF_TOKEN or `hf auth login`"
            raise forbidden(f"the hub has no such model, or refuses it ({status}); {fix}") from None
        raise MeshdError(ErrorCode.UNAVAILABLE, f"the hub answers with the status {status}") from None
    except (httpx2.HTTPError, OfflineModeIsEnabled) as error:
        raise MeshdError(ErrorCode.UNAVAILABLE, f"the hub cannot be reached: {error!s:.200}") from None
    except HFValidationError as error:
        raise invalid(str(error)) from None


class HubFolder:
    """The folder that a model's path names or, for llama.cpp, that holds its file."""

    def __init__(self, model: ModelSpec, token: str | None) -> None:
        assert model.hub is not None
        self._repository, revision, inside = model.hub
        # None would stand for whatever token this account has.
        self._model, self._token = model, token or False
        folder, self.file = posixpath.split(inside) if model.engine == "llama.cpp" else (inside, "")
        self._prefix = folder and f"{folder}/"
        with _translated_errors():
            api = HfApi(token=self._token)
            self.commit = (
                model.commit
                or api.model_info(self._repository, revision=revision, timeout=_TIMEOUT_SECONDS).sha
            )
            entries = list(api.list_repo_tree(self._repository, recursive=True, revision=self.commit))
        self._every = {each.path: each for each in entries if isinstance(each, RepoFile)}
        self.files = {
            path.removeprefix(self._prefix): each
            for path, each in self._every.items()
            if path.startswith(self._prefix) and {"", ".", ".."}.isdisjoint(path.split("/"))
        }
        if (self.file if model.engine == "llama.cpp" else "config.json") not in self.files:
            raise invalid(self._why_not_found())

    def names(self) -> set[str]:
        return {name for name in self.files if "/" not in name}

    def size(self, name: str) -> int:
        if name not in self.files:
            raise invalid(f"{name} is missing")
        return self.files[name].size

    def open(self, name: str) -> BinaryIO:
        return io.BufferedReader(_RemoteFile(self, name), MIB)

    def needed(self) -> dict[str, int]:
        """The sizes of the files that the engine needs, by name."""
        if self._model.engine == "llama.cpp":
            from meshd.serving.sizing.gguf_header import file_names

            names = file_names(self.file)
        else:
            small = (name for name in self.files if name.endswith(_SMALL_FILES))
            names = [
                *(name for name in small if not name.startswith(_OTHER_FORMATS)),
                *vllm.weight_files(self),
            ]
        return {name: self.size(name) for name in names}

    def read(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        url = hf_hub_url(self._repository, self._prefix + name, revision=self.commit)
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        # A redirect to another host does not get the token.
        request = get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        )
        with _translated_errors(), request as response:
            hf_raise_for_status(response)
            # A mirror may send the whole file.
            at = start if response.status_code == 206 else 0
            for piece in response.iter_bytes():
                yield piece[max(0, start - at) : stop - at]
                if (at := at + len(piece)) >= stop:
                    return
        raise MeshdError(ErrorCode.UNAVAILABLE, f"the hub sent only a part of {name}")

    def _why_not_found(self) -> str:
        choices = [
            path
            for path in self._every
            if path.endswith(".gguf") and ("-of-0" not in path or "-00001-of-" in path)
        ]
        if not choices:
            lacks = (
                "no GGUF file, which llama.cpp takes"
                if self._model.engine == "llama.cpp"
                else "no config.json"
            )
            return f"it has {lacks}"
        more = ", ..." if len(choices) > _MAX_CHOICES else ""
        return (
            f"name one of its files, as hf:{self._repository}/FILE: {', '.join(choices[:_MAX_CHOICES])}{more}"
        )


class _RemoteFile(io.RawIOBase):
    def __init__(self, folder: HubFolder, name: str) -> None:
        self._folder, self._name = folder, name
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = (0, self._at, self._folder.size(self._name))[whence] + offset
        return self._at

    def readall(self) -> bytes:
        return self._take(self._folder.size(self._name))

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        data = self._take(len(view))
        view[: len(data)] = data
        return len(data)

    def _take(self, most: int) -> bytes:
        stop = min(self._at + most, self._folder.size(self._name))
        data = b"".join(self._folder.read(self._name, self._at, stop)) if stop > self._at else b""
        self._at += len(data)
        return data
