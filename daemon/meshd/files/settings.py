"""The `[files]` table."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from meshd_protocol.limits import GIB
from meshd_protocol.models import Written
from meshd_protocol.units import Size


class FileSettings(Written):
    # Where scratch folders are made. The items' account has to be able to write there.
    scratch: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    cache_bytes: Size = 10 * GIB
    # Unset, a checkpoint may be as large as its job's quota.
    checkpoint_bytes: Size | None = None
