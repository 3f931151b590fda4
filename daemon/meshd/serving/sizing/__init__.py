"""Works out a model's figures from the headers of its files. The weights are never read."""

import os
from pathlib import Path

from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.models import WireModel, validate
from meshd_protocol.placement import ModelSpec


class SizingResult(WireModel):
    """What the sizing process tells its member: the sized model, or why there is none."""

    model: ModelSpec | None = None
    why: str = ""
    # The member lacks the files, as against having bad ones.
    absent: bool = False


def sized(model: ModelSpec) -> ModelSpec:
    """The model with its figures filled in from its files. A figure that the job gives wins."""
    if model.sized or model.path is None:
        return model
    path = Path(model.path)
    try:
        # Imported here, because the gguf package brings numpy.
        if model.engine == "vllm":
            from meshd.serving.sizing import vllm

            figures = vllm.figures(path)
        else:
            from meshd.serving.sizing import llama

            figures = llama.figures(path, model.context, model.kv_bytes_per_layer)
        return validate(ModelSpec, figures | model.model_dump(exclude_defaults=True))
    except OSError as error:
        raise invalid(f"model {error.filename or path}: {error.strerror}") from None
    except MeshdError as error:
        raise invalid(f"model {path}: {error}") from None


def sized_if_here(model: ModelSpec) -> ModelSpec:
    """Size a model for a client. One that is not here, or that this user cannot read, is left to a member."""
    if model.path is None or not os.access(os.path.expanduser(model.path), os.R_OK):
        return model
    return sized(model.model_copy(update={"path": os.path.abspath(os.path.expanduser(model.path))}))
