"""What the sizing process tells its member."""

from meshd_protocol.models import Wire
from meshd_protocol.placement import ModelSpec


class Finding(Wire):
    model: ModelSpec | None = None
    why: str = ""
    # The member lacks the files, as against having bad ones.
    absent: bool = False
