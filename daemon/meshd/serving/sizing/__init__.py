"""Works out a model's figures from the headers of its files. The weights are never read."""

import os
from pathlib import Path

from meshd.serving.sizing import vllm
from meshd.serving.sizing.folder import LocalFolder, ModelFolder
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.models import WireModel, validate
from meshd_protocol.placement import ModelSpec


class SizingResult(WireModel):
    """What the sizing process tells its member: the sized model, or why there is none."""

    model: ModelSpec | None = None
    why: str = ""
    # The member lacks the files, as against having bad ones.
    absent: bool = False


class SizingInput(WireModel):
    model: ModelSpec
    hub_token: str | None = None


def sized(model: ModelSpec, hub_token: str | None = None) -> ModelSpec:
    """The model with its figures filled in from its files. A figure that the job gives wins."""
    if model.sized or model.path is None:
        return model
    try:
        figures = _hub_figures(model, hub_token) if model.hub else _local_figures(model, Path(model.path))
        return validate(ModelSpec, figures | model.model_dump(exclude_defaults=True))
    except OSError as error:
        raise invalid(f"model {error.filename or model.path}: {error.strerror}") from None
    except MeshdError as error:
        raise MeshdError(error.code, f"model {model.path}: {error}") from None


def sized_if_here(model: ModelSpec, hub_token: str | None = None) -> tuple[ModelSpec, str | None]:
    """Size a model for a client, and return it with the hub token that its job needs.

    One that is not here, or that this user cannot read, is left to a member.
    """
    if model.hub:
        return _sized_from_hub(model, hub_token)
    if model.path is None or not os.access(os.path.expanduser(model.path), os.R_OK):
        return model, None
    return sized(model.model_copy(update={"path": os.path.abspath(os.path.expanduser(model.path))})), None


def _sized_from_hub(model: ModelSpec, given: str | None) -> tuple[ModelSpec, str | None]:
    """The caller's own token leaves this machine only for a model that the hub refuses without it."""
    from huggingface_hub import get_token

    try:
        return sized(model, given), given
    except MeshdError as error:
        if error.code == ErrorCode.UNAVAILABLE:
            # Members may reach a hub that this machine cannot.
            return model, given
        if error.code != ErrorCode.FORBIDDEN or given or not (own := get_token()):
            raise
    return sized(model, own), own


def _local_figures(model: ModelSpec, path: Path) -> dict[str, object]:
    path.stat()
    if model.engine == "vllm" and not path.is_dir():
        hint = "; a GGUF file goes with llama.cpp" if path.suffix == ".gguf" else ""
        raise invalid(f"vllm takes a folder with config.json and safetensors files{hint}")
    if model.engine == "llama.cpp" and path.is_dir():
        raise invalid("it is a folder, and llama.cpp takes a GGUF file; a safetensors folder goes with vllm")
    return _figures(model, LocalFolder(path if path.is_dir() else path.parent), path.name)


def _hub_figures(model: ModelSpec, token: str | None) -> dict[str, object]:
    from meshd.serving.sizing.hub import HubFolder

    folder = HubFolder(model, token)
    figures = _figures(model, folder, folder.file)
    return figures | {"commit": folder.commit, "download_bytes": sum(folder.needed().values())}


def _figures(model: ModelSpec, folder: ModelFolder, file: str) -> dict[str, object]:
    if model.engine == "vllm":
        return vllm.figures(folder, model.context)
    # Imported here, because the gguf package brings numpy.
    from meshd.serving.sizing import llama

    return llama.figures(folder, file, model.context, model.kv_bytes_per_layer)
