"""Base models, common field types, and validation errors as one plain sentence."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from meshd_protocol import limits
from meshd_protocol.errors import MeshdError, invalid

WIRE_VERSION = 1

M = TypeVar("M", bound=BaseModel)

Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH)]
# Tokens go into subjects, so they can hold no dot, space or wildcard.
Token = Annotated[str, Field(pattern=r"^[0-9A-Za-z_-]{1,64}$")]
Count = Annotated[int, Field(ge=0, lt=2**62)]
Share = Annotated[float, Field(ge=0, le=1)]


class WireModel(BaseModel):
    """The base for what daemons write. Unknown fields are ignored, so machines can upgrade one at a time."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)


class Message(WireModel):
    v: int = WIRE_VERSION


class InputModel(WireModel):
    """The base for what people write. An unknown field is refused, with the nearest known name."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        if isinstance(data, dict):
            refuse_unknown(data, cls.model_fields)
        return data


def refuse_unknown(given: Iterable[object], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            name = str(key)[:60]
            near = get_close_matches(name, known, n=1, cutoff=0.5)
            raise ValueError(f"unknown field {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))


def validate(model: type[M], data: object) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise explained(error) from None


def explained(error: ValidationError) -> MeshdError:
    return invalid("; ".join(_sentence(detail) for detail in error.errors(include_url=False)[:3]))


def _sentence(detail: ErrorDetails) -> str:
    message = detail["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if detail["type"] == "model_type":
        message = "should be an object of named fields"
    where = ".".join(str(part)[:60] for part in detail["loc"])
    return f"{where}: {message}" if where else message


def _check_os_text(text: str) -> str:
    if b"\0" in text.encode(errors="surrogateescape"):
        raise ValueError("cannot hold a NUL character")
    return text


def _check_variable_name(name: str) -> str:
    if not name or "=" in name:
        raise ValueError(f"{name[:40]!r} is not the name of an environment variable")
    return name


def _check_function_name(name: str) -> str:
    module, _, attribute = name.partition(":")
    if not all(module.split(".")) or not all(part.isidentifier() for part in attribute.split(".")):
        raise ValueError(f"{name[:80]!r} is not of the form module:callable")
    return name


def _check_argument_list(value: object) -> object:
    if isinstance(value, str):
        raise ValueError('should be a list of arguments, such as ["sh", "-c", "..."], not one string')
    return value


OsText = Annotated[str, AfterValidator(_check_os_text)]
Argv = Annotated[list[OsText], Field(min_length=1), BeforeValidator(_check_argument_list)]
Environment = dict[Annotated[OsText, AfterValidator(_check_variable_name)], OsText]
FunctionName = Annotated[OsText, AfterValidator(_check_function_name)]
