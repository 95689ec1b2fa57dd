"""A certificate authority for throwaway clusters. Its certificates last a day."""

import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tunnel.address import as_ip


class Authority:
    """Writes ca.crt and ca.key into `folder`, and NAME.crt and NAME.key for each one issued."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.certificate = folder / "ca.crt"
        self._name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "throwaway authority")])
        self._key = ec.generate_private_key(ec.SECP256R1())
        signs_certificates = x509.KeyUsage(
            False, False, False, False, False, True, True, False, False
        )
        self._write("ca", self._name, self._key, x509.BasicConstraints(True, 0), signs_certificates)

    def issue(self, name: str, *hosts: str, organization: str | None = None) -> tuple[Path, Path]:
        """A certificate and key for server and client alike, valid for `hosts` and loopback."""
        subject = [x509.NameAttribute(NameOID.COMMON_NAME, name)]
        if organization:
            subject.append(x509.NameAttribute(NameOID.ORGANIZATION_NAME, organization))
        names = [
            x509.IPAddress(ip) if (ip := as_ip(host)) else x509.DNSName(host)
            for host in dict.fromkeys([*hosts, "127.0.0.1", "localhost"])
        ]
        usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        return self._write(
            name,
            x509.Name(subject),
            ec.generate_private_key(ec.SECP256R1()),
            x509.SubjectAlternativeName(names),
            x509.ExtendedKeyUsage(usages),
        )

    def _write(
        self,
        name: str,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        *extensions: x509.ExtensionType,
    ) -> tuple[Path, Path]:
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        pem = serialization.Encoding.PEM
        files = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        files[0].write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(pem))
        files[1].write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        return files
