"""`[bus]`: where the bus is, and how to log in to it."""

from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr

from meshd_protocol.limits import MIB
from meshd_protocol.models import InputModel
from meshd_protocol.units import Size

# How the name of a certificate authority from `meshd init` begins.
AUTHORITY_NAME = "meshd authority"


def _server_url(url: str) -> str:
    url = url.strip() if "://" in url else f"nats://{url.strip()}"
    parts = urlsplit(url)
    if parts.scheme not in ("nats", "tls") or not parts.hostname:
        raise ValueError("a server is a URL such as nats://bus1:4222")
    return url if parts.port else f"{parts.scheme}://{parts.netloc}:4222"


def shown(url: str) -> str:
    """Return a server's URL without the credentials that it may hold."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


class BusSettings(InputModel):
    servers: list[Annotated[str, AfterValidator(_server_url)]] = Field(default_factory=list)
    user: str | None = None
    password: SecretStr | None = None
    creds: str | None = None
    ca: str | None = None
    replicas: int = Field(1, ge=1, le=5)
    # Unset, each is a share of the store's disk.
    results_bytes: Annotated[Size, Field(ge=MIB)] | None = None
    objects_bytes: Annotated[Size, Field(ge=MIB)] | None = None

    @property
    def ca_is_inline(self) -> bool:
        """Whether `ca` is the certificate itself, not a path. That lets one file configure a machine."""
        return "-----BEGIN" in (self.ca or "")

    def for_client(self) -> dict[str, object]:
        """What a client on any machine needs to reach this bus, but for a login."""
        ca = self.ca if self.ca_is_inline or not self.ca else Path(self.ca).read_text()
        return {"servers": list(map(shown, self.servers))} | ({"ca": ca} if ca else {})

    def located_in(self, folder: Path) -> Self:
        """Return a copy whose paths are resolved against `folder`, that of the file that gave them."""
        files = {"creds": self.creds, "ca": None if self.ca_is_inline else self.ca}
        paths = {key: str(folder / Path(name).expanduser()) for key, name in files.items() if name}
        return self.model_copy(update=paths)


def loopback_bus(port: int, password: str) -> BusSettings:
    """Return the settings for a bus that a daemon has started for itself."""
    return BusSettings(servers=[f"nats://127.0.0.1:{port}"], user="meshd", password=SecretStr(password))
