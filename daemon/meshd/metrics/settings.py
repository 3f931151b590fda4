"""`[metrics]`."""

from meshd_protocol.claims import Port
from meshd_protocol.models import Name, Written


class MetricsSettings(Written):
    # Without a port there is no endpoint.
    port: Port | None = None
    # The endpoint has no authentication, and names the members.
    address: Name = "127.0.0.1"
