"""A fleet's own certificate authority, and the one certificate that it ever signs: the bus's.

The authority's key is never written. So nobody can make a second certificate, and bus hosts can take
this one as proof of each other.
"""

import datetime
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from meshd.setup.hosts import BusHost

_LIFETIME = datetime.timedelta(days=3653)
# A machine whose clock is behind must not find the certificate too new.
_BACKDATED = datetime.timedelta(days=2)


@dataclass(frozen=True)
class Certificates:
    """The authority's certificate, and the bus's certificate and key, in PEM form."""

    authority: str
    bus: str
    bus_key: str


def issue(hosts: Sequence[BusHost]) -> Certificates:
    authority_key, bus_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = _name(f"meshd authority {secrets.token_hex(4)}")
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

    names = x509.SubjectAlternativeName(
        x509.IPAddress(host.ip) if host.ip else x509.DNSName(host.name) for host in hosts
    )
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
