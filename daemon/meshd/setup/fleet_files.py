"""`meshd init`: every file that a new fleet needs, in one folder."""

import datetime
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from meshd.base.system_files import private_opener
from meshd.bus.server import find_server, server_version
from meshd.config.bus import AUTHORITY_NAME
from meshd.setup import bus_config, member_file
from meshd.setup.hosts import BusHost
from meshd_protocol.errors import MeshdError, invalid

_LIFETIME = datetime.timedelta(days=3653)
# A machine whose clock is behind must not find the certificate too new.
_BACKDATED = datetime.timedelta(days=2)


@dataclass(frozen=True)
class Certificates:
    """The authority's certificate, and the bus's certificate and key, in PEM form."""

    authority: str
    bus: str
    bus_key: str

    def as_files(self, names: Sequence[str]) -> dict[str, str]:
        return dict(zip(names, (self.authority, self.bus, self.bus_key), strict=True))


def issue(hosts: Sequence[BusHost]) -> Certificates:
    authority_key, bus_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = _name(f"{AUTHORITY_NAME} {secrets.token_hex(4)}")
    now = datetime.datetime.now(datetime.UTC)

    def signed(subject: x509.Name, key: ec.EllipticCurvePrivateKey, *more: x509.ExtensionType) -> str:
        is_authority = key is authority_key
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - _BACKDATED, now + _LIFETIME
        )
        for critical in (x509.BasicConstraints(is_authority, None), _usage(is_authority)):
            builder = builder.add_extension(critical, critical=True)
        # Python 3.13 refuses a chain without the key identifiers.
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *more,
        ):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM).decode()

    addresses = (x509.IPAddress(host.ip) if host.ip else x509.DNSName(host.name) for host in hosts)
    names = x509.SubjectAlternativeName(addresses)
    both_ends = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    return Certificates(
        authority=signed(issuer, authority_key),
        bus=signed(_name("meshd bus"), bus_key, names, both_ends),
        bus_key=bus_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    )


def days_left(pem: str) -> int:
    expiry = x509.load_pem_x509_certificate(pem.encode()).not_valid_after_utc
    return (expiry - datetime.datetime.now(datetime.UTC)).days


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _usage(is_authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def create(
    folder: Path, hosts: Sequence[BusHost], *, allow_adhoc: bool, as_submitter: bool = False
) -> list[Path]:
    """Write all of the files or none, and never over one that exists."""
    rendered = _render_files(folder.absolute(), hosts, allow_adhoc, as_submitter)
    files = {folder / name: text for name, text in rendered.items()}
    if taken := [path for path in files if os.path.lexists(path)]:
        raise invalid(f"{taken[0]} exists, and init never overwrites; name another folder")
    written: list[Path] = []
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, text in files.items():
            with open(path, "x", encoding="utf-8", opener=private_opener) as file:
                written.append(path)
                file.write(text)
    except OSError as error:
        for path in written:
            path.unlink()
        raise invalid(f"{error.filename or folder}: {error.strerror}") from None
    return written


def _render_files(
    folder: Path, hosts: Sequence[BusHost], allow_adhoc: bool, as_submitter: bool
) -> dict[str, str]:
    certificates = issue(hosts)
    passwords = bus_config.Passwords(secrets.token_hex(24), secrets.token_hex(24))

    def login(user: str, password: str) -> dict[str, object]:
        servers = [host.url for host in hosts]
        return {"servers": servers, "user": user, "password": password, "ca": certificates.authority}

    member = member_file.with_login(
        member_file.new(allow_adhoc=allow_adhoc, as_submitter=as_submitter),
        login("member", passwords.member) | {"replicas": len(hosts)},
    )
    notice = (
        "# The shared login. All who have it are one person, so give each their own with `meshd user add`."
    )
    client = member_file.with_login(f"{notice}\n", login("submitter", passwords.submitter))
    version = _local_version()
    buses = {
        bus_config.config_name(number): bus_config.localize(
            bus_config.render(hosts, number, passwords), folder, folder / f"store-{number}", version
        )
        for number in range(1, len(hosts) + 1)
    }
    keys = certificates.as_files(bus_config.TLS_FILES)
    return {"member.toml": member, "client.toml": client, **buses, **keys}


def _local_version() -> tuple[int, ...]:
    """Return nats-server's version here, or () if there is none: `install` asks again on the bus host."""
    try:
        return server_version(find_server())
    except MeshdError:
        return ()
