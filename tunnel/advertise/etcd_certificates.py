"""The steps that make and renew etcd's certificates. No private key leaves its machine."""

import shlex
from collections.abc import Sequence

from tunnel.address import as_ip
from tunnel.advertise.shell import Step, chained, continued

CA_CERTIFICATE, CA_KEY = "pki/ca.crt", "pki/ca.key"
AUTHORITY_DAYS, CERTIFICATE_DAYS = 3650, 825
LONGEST_COMMON_NAME = 64  # X.509's limit

_KEY_TYPE = "ec -pkeyopt ec_paramgen_curve:P-256"


def key_pair(name: str) -> tuple[str, str]:
    return _file(name, "crt"), _file(name, "key")


def make_authority() -> Step:
    command = continued(
        f"[ -e {CA_CERTIFICATE} ] || [ -e {CA_KEY} ] || openssl req -x509 -nodes",
        f"-newkey {_KEY_TYPE} -days {AUTHORITY_DAYS} -subj /CN=etcd-ca",
        "-addext basicConstraints=critical,CA:TRUE",  # a host may lack openssl.cnf, which adds it
        f"-addext keyUsage=critical,keyCertSign,cRLSign -keyout {CA_KEY} -out {CA_CERTIFICATE}",
    )
    explanation = "Once for the whole cluster: make its certificate authority (OpenSSL 3)."
    return Step("authority", explanation, f"mkdir -p pki\n{command}")


def issue(name: str, hosts: Sequence[str], *, beside_authority: bool = False) -> list[Step]:
    """A certificate for a server at `hosts`, or with none for a client."""
    names = ",".join(f"IP:{host}" if as_ip(host) else f"DNS:{host}" for host in hosts)
    sign = _sign(name, names and shlex.quote(names))
    if beside_authority:
        return [Step("certificate", f"On {name}: make its certificate.", chained(_ask(name), sign))]
    return _across_machines(name, sign)


def renew(name: str) -> list[Step]:
    """The names are the old certificate's, whichever way the cluster uses."""
    read = f"openssl x509 -in {_file(name, 'crt')} -noout -ext subjectAltName"
    names = f"names=$({read} | sed '1d; s/ //g; s/IPAddress/IP/g' | grep .)"
    return _across_machines(name, chained(names, _sign(name, '"$names"')))


def _across_machines(name: str, sign: str) -> list[Step]:
    return [
        Step(
            "request",
            f"On {name}: ask for a certificate. Paste what this prints where {CA_KEY} is.",
            chained(_ask(name), _print_copy(_file(name, "csr"))),
        ),
        Step(
            "certificate",
            f"Where {CA_KEY} is: sign the request. Paste what this prints on {name}.",
            chained(sign, _print_copy(CA_CERTIFICATE, _file(name, "crt"))),
        ),
    ]


def _ask(name: str) -> str:
    """A key that exists is kept, so that a running etcd's certificate still fits it."""
    key = _file(name, "key")
    return chained(
        "mkdir -p pki",
        f"{{ [ -e {key} ] || openssl genpkey -algorithm {_KEY_TYPE} -out {key}; }}",
        f"openssl req -new -key {key} {_subject(name)} -out {_file(name, 'csr')}",
    )


def _sign(name: str, quoted_names: str) -> str:
    """The subject and the names come from here, never from the request."""
    return continued(
        f"openssl req -x509 -in {_file(name, 'csr')} {_subject(name)} -out {_file(name, 'crt')}",
        f"-CA {CA_CERTIFICATE} -CAkey {CA_KEY} -days {CERTIFICATE_DAYS} -copy_extensions none",
        "-addext basicConstraints=CA:FALSE "
        f"-addext extendedKeyUsage={quoted_names and 'serverAuth,'}clientAuth",
        quoted_names and f"-addext subjectAltName={quoted_names}",
    )


def _subject(name: str) -> str:
    return f"-subj /CN={name[:LONGEST_COMMON_NAME]}"


def _file(name: str, suffix: str) -> str:
    return f"pki/{'ca_member' if name == 'ca' else name}.{suffix}"


def _print_copy(*files: str) -> str:
    """Machines behind NAT cannot scp to each other, but their operator has a terminal on each."""
    return (
        f"for file in {' '.join(files)}; do "
        """printf "cat > %s <<'EOF'\\n%s\\nEOF\\n" $file "$(cat $file)"; done"""
    )
