"""Text that is handed to the operating system or to Python: arguments, variables and function names."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field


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
