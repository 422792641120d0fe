"""The federation's own certificate authority. A subject's CN is a name, and its OU a role."""

import hashlib
import ipaddress
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = timedelta(days=365)
_AUTHORITY_LIFETIME = timedelta(days=30 * 365)
# Every certificate is valid from long ago. One that began when it was made would lock its holder
# out if the Director's clock was ahead just then, and nobody can use it before it exists anyway.
_VALID_FROM = datetime(2020, 1, 1, tzinfo=UTC)
_PEM = serialization.Encoding.PEM

# What reading a damaged certificate or key may raise.
MALFORMED = (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion)


@dataclass(frozen=True)
class Subject:
    """What a certificate says of its holder."""

    name: str
    role: str
    key: str  # the fingerprint of the public key, which renewal does not change
    expires: datetime
    renew_from: datetime
    other_names: tuple[str, ...]  # its DNS names


def read(certificate: bytes) -> Subject:
    """Parse a PEM certificate, without checking who signed it. May raise one of `MALFORMED`."""
    parsed = x509.load_pem_x509_certificate(certificate)

    def field(oid: x509.ObjectIdentifier) -> str:
        return next((str(each.value) for each in parsed.subject.get_attributes_for_oid(oid)), "")

    other_names = []
    for extension in parsed.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            other_names += extension.value.get_values_for_type(x509.DNSName)
    expires = parsed.not_valid_after_utc
    return Subject(
        name=field(NameOID.COMMON_NAME),
        role=field(NameOID.ORGANIZATIONAL_UNIT_NAME),
        key=_fingerprint(parsed),
        expires=expires,
        renew_from=expires - LIFETIME / 2,
        other_names=tuple(other_names),
    )


def new_key() -> bytes:
    """A P-256 private key, as PEM with no password."""
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def signing_request(key: bytes) -> bytes:
    """Proves that we hold the key. It names nobody, since the Director decides name and role."""
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    return builder.sign(_private(key), hashes.SHA256()).public_bytes(_PEM)


def belongs_to(certificate: bytes, key: bytes) -> bool:
    public = serialization.load_pem_private_key(key, None).public_key()
    return public == x509.load_pem_x509_certificate(certificate).public_key()


def is_signed_by(chain: bytes, roots: bytes) -> bool:
    """Whether one of the roots signed the last certificate of the chain."""
    top = x509.load_pem_x509_certificates(chain)[-1]
    for root in x509.load_pem_x509_certificates(roots):
        with suppress(ValueError, TypeError, InvalidSignature):
            top.verify_directly_issued_by(root)
            return True
    return False


@dataclass(frozen=True)
class Authority:
    """The root certificate and its key, which only the Director holds."""

    certificate: bytes
    key: bytes

    @classmethod
    def create(cls) -> "Authority":
        key = new_key()
        public = _private(key).public_key()
        tag = x509.SubjectKeyIdentifier.from_public_key(public).digest.hex()[:12]
        name = _name(f"convoyfl {tag}", "authority")
        usage = x509.KeyUsage(
            digital_signature=True,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=True,
            encipher_only=False,
            decipher_only=False,
        )
        builder = (
            _builder(name, public, _AUTHORITY_LIFETIME)
            .issuer_name(name)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
        )
        return cls(builder.sign(_private(key), hashes.SHA256()).public_bytes(_PEM), key)

    def is_sound(self) -> bool:
        """Whether the key is the certificate's, and has signed it."""
        try:
            own = self.certificate
            return belongs_to(own, self.key) and is_signed_by(own, own)
        except MALFORMED:
            return False

    def issue(
        self, request: bytes, name: str, role: str, lifetime: timedelta = LIFETIME, host: str = ""
    ) -> bytes:
        """Certify the request's key: as a client's, or with `host` as that server's."""
        parsed = x509.load_pem_x509_csr(request)
        public = parsed.public_key()
        if not parsed.is_signature_valid or not isinstance(public, ec.EllipticCurvePublicKey):
            raise ValueError("The signing request is not valid.")
        signer = _private(self.key)
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if host else ExtendedKeyUsageOID.CLIENT_AUTH
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
        builder = (
            _builder(_name(name, role), public, lifetime)
            .issuer_name(x509.load_pem_x509_certificate(self.certificate).subject)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
            .add_extension(issuer, critical=False)
        )
        if host:
            builder = builder.add_extension(x509.SubjectAlternativeName([_host(host)]), False)
        return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)


def _builder(
    subject: x509.Name, key: ec.EllipticCurvePublicKey, lifetime: timedelta
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(max(datetime.now(UTC) + lifetime, _VALID_FROM))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _name(name: str, role: str) -> x509.Name:
    fields = (NameOID.ORGANIZATIONAL_UNIT_NAME, role), (NameOID.COMMON_NAME, name)
    return x509.Name([x509.NameAttribute(oid, value) for oid, value in fields])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _private(key: bytes) -> ec.EllipticCurvePrivateKey:
    private = serialization.load_pem_private_key(key, None)
    assert isinstance(private, ec.EllipticCurvePrivateKey)
    return private


def _fingerprint(certificate: x509.Certificate) -> str:
    public = certificate.public_key().public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return hashlib.sha256(public).hexdigest()
