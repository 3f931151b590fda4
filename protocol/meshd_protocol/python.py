"""The Python environment that a job was submitted from."""

from typing import Annotated

from pydantic import Field

from meshd_protocol.models import InputModel, OsText, Token

Requirements = Annotated[list[Annotated[OsText, Field(pattern=r"^[^\r\n]+$")]], Field(max_length=5000)]


class PythonEnvironment(InputModel):
    """A member uses `python` itself where its `digest` is the same, and otherwise installs `packages`."""

    # Such as `3.11`, or a range such as `>=3.10`.
    version: Annotated[str, Field(pattern=r"^[0-9<>=!~][0-9<>=!~.,* ]{0,63}$")] | None = None
    python: OsText | None = None
    digest: Token | None = None
    packages: Requirements = []
    # Why no copy of it can be built.
    obstacle: str | None = None
