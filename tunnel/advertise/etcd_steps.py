"""The shell commands that make an etcd member's certificates, start it and enrol it."""

import shlex
import textwrap
from collections.abc import Mapping, Sequence

from msgspec import Struct

from tunnel.address import as_ip

CA_CERTIFICATE, CA_KEY = "pki/ca.crt", "pki/ca.key"
AUTHORITY_DAYS, CERTIFICATE_DAYS = 3650, 825
LONGEST_COMMON_NAME = 64  # X.509's limit
# etcd refuses a change of membership until all members have been connected for 5 s.
RETRIES = 30

_NEW_KEY = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"


class Step(Struct, frozen=True):
    name: str
    explanation: str
    shell: str

    def text(self) -> str:
        return f"{comment(self.explanation)}\n{self.shell}"


class Client(Struct, frozen=True):
    """How this node's shell reaches the cluster."""

    endpoints: str
    key_pair: tuple[str, str] | None
    environment: dict[str, str]

    def tls_flags(self) -> list[str]:
        if not self.key_pair:
            return []
        return ["--cacert", CA_CERTIFICATE, "--cert", self.key_pair[0], "--key", self.key_pair[1]]

    def function(self) -> str:
        """A function, since exported ETCDCTL_ variables would clash with the user's later flags."""
        call = _lines(
            f"{_assign(self.environment)}etcdctl --endpoints {shlex.quote(self.endpoints)}",
            f'{shlex.join(self.tls_flags())} "$@"'.strip(),
        )
        return f"cluster() {{\n{textwrap.indent(call, '  ')}\n}}"


def key_pair(name: str) -> tuple[str, str]:
    stem = "ca_member" if name == "ca" else name
    return f"pki/{stem}.crt", f"pki/{stem}.key"


def comment(text: str) -> str:
    return textwrap.fill(
        text, 96, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False
    )


def make_authority() -> Step:
    command = _lines(
        f"[ -e {CA_CERTIFICATE} ] || [ -e {CA_KEY} ] || {_NEW_KEY}",
        f"-days {AUTHORITY_DAYS} -subj /CN=etcd-ca -addext keyUsage=critical,keyCertSign,cRLSign",
        f"-keyout {CA_KEY} -out {CA_CERTIFICATE}",
    )
    explanation = "Once for the whole cluster: make its certificate authority."
    return Step("authority", explanation, f"mkdir -p pki\n{command}")


def make_certificate(name: str, hosts: Sequence[str]) -> Step:
    certificate, key = key_pair(name)
    names = ",".join(f"IP:{host}" if as_ip(host) else f"DNS:{host}" for host in hosts)
    return Step(
        "certificate",
        f"Make the certificate of {name} where {CA_KEY} is (OpenSSL 3). "
        f"Then {name} needs {CA_CERTIFICATE}, {certificate} and {key}.",
        _lines(
            _NEW_KEY,
            f"-CA {CA_CERTIFICATE} -CAkey {CA_KEY} -days {CERTIFICATE_DAYS} "
            + shlex.join(["-subj", f"/CN={name[:LONGEST_COMMON_NAME]}"]),
            "-addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth",
            shlex.join(["-addext", f"subjectAltName={names}"]),
            shlex.join(["-keyout", key, "-out", certificate]),
        ),
    )


def start(explanation: str, flags: Sequence[str], environment: Mapping[str, str]) -> Step:
    command = _lines(f"{_assign(environment)}etcd", *map(shlex.quote, flags))
    return Step("start", explanation, command)


def add_learner(name: str, peer_urls: str, client: Client) -> Step:
    add = shlex.join(["member", "add", name, "--learner", f"--peer-urls={peer_urls}"])
    explanation = f"On {name}: announce it as a learner, which has no vote and risks no quorum."
    return Step("add", explanation, f"{client.function()}\n{_retry(f'cluster {add}')}")


def promote(name: str, client: Client) -> Step:
    return Step(
        "promote",
        f"On {name}, in a second shell: give it a vote. etcd refuses until it has caught up.",
        f"{client.function()}\n{_retry(f'cluster member promote {_member_id(name)}')}",
    )


def update(name: str, peer_urls: Sequence[str], client: Client) -> Step:
    # The peer port takes HTTP/2 for gRPC.
    curl = ["curl", "-fsS", "-m", "5", "--http1.1", *client.tls_flags()]
    probes = [shlex.join([*curl, f"{url}/version"]) for url in peer_urls]
    flag = shlex.quote(f"--peer-urls={','.join(peer_urls)}")
    command = " &&\n  ".join([*probes, f"cluster member update {_member_id(name)} {flag}"])
    return Step(
        "update",
        f"On {name}, in a second shell: give the others its new URL, provided that it answers.",
        f"{client.function()}\n{command}",
    )


def close_old_way(name: str, listen_urls: str) -> Step:
    return Step(
        "finish",
        "etcd keeps using old URLs while they answer. When all members have moved, restart them "
        f"in turn once more, {name} with this flag in place of the one above:",
        comment(shlex.quote(f"--listen-peer-urls={listen_urls}")),
    )


def _member_id(name: str) -> str:
    program = shlex.quote(f'$3 == "{name}" {{print $1}}')
    return f"\"$(cluster member list | awk -F', ' {program})\""


def _retry(command: str) -> str:
    """Its status is that of the last attempt, and it never ends the user's own shell."""
    return f"(for _ in $(seq {RETRIES}); do\n  {command} && exit\n  sleep 1\ndone; exit 1)"


def _assign(environment: Mapping[str, str]) -> str:
    return "".join(f"{name}={shlex.quote(value)} " for name, value in environment.items())


def _lines(*lines: str) -> str:
    return " \\\n  ".join(lines)
