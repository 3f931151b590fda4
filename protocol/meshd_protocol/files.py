"""Files that travel with a job."""

from meshd_protocol.models import Count, Written


class SentFile(Written):
    """One entry of `send`, once its content is in the store."""

    path: str
    sha256: str
    size: Count
    executable: bool = False
