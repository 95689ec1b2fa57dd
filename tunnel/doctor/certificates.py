"""Judges a service's certificate: its dates, and its names as etcd checks them."""

import datetime
from collections.abc import Sequence
from contextlib import suppress

import trio
from cryptography import x509

from tunnel.address import Address, as_ip
from tunnel.doctor import limits
from tunnel.doctor.context import ETCD
from tunnel.doctor.finding import Check, Finding
from tunnel.doctor.together import each_of
from tunnel.exits.endpoint import resolve

_DATE = "%Y-%m-%d %H:%M UTC"


def check_expiry(subject: str, service: str, certificate: x509.Certificate) -> Finding:
    check, now = Check("expiry", subject), datetime.datetime.now(datetime.UTC)
    begins, ends = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    fatal = service != "kubelet"  # by default, an API server does not verify a kubelet
    renew = "issue a new one, and restart the service if it does not load it by itself"
    if service in ETCD:
        renew += "; `tunnel advertise NODE --for etcd --renew` prints the commands"
    if now > ends:
        return check.fault(f"its certificate expired on {ends:{_DATE}}", renew, fatal=fatal)
    if now < begins:
        return check.fault(
            f"its certificate is not valid before {begins:{_DATE}}, and it is {now:{_DATE}}",
            "set the clock of this host, or of the one that issued it",
            fatal=fatal,
        )
    notice = datetime.timedelta(seconds=limits.RENEW_WITHIN)
    if ends - now < min(notice, (ends - begins) * limits.RENEW_SHARE):
        return check.warn(f"its certificate expires on {ends:{_DATE}}", renew)
    return check.ok(f"valid until {ends:{_DATE}}")


def check_hosts(
    subject: str, node: str, certificate: x509.Certificate, hosts: Sequence[str], *, certain: bool
) -> Finding:
    """`hosts` are those that it advertises if `certain`, or else those that it is likely to."""
    check, names = Check("names", subject), names_in(certificate)
    missing = [host for host in hosts if not covers(names, host)]
    if not missing:
        return check.ok(f"its certificate names {', '.join(hosts)}")
    which = "which it advertises" if certain else "which matters if its clients dial that"
    return check.fault(
        f"its certificate does not name {', '.join(missing)}, {which}; {_listed(names)}",
        f"add {_as_sans(missing)} to its subjectAltName; {_advice(node)}",
        fatal=certain,
    )


async def check_source(node: str, certificate: x509.Certificate, source: str) -> Finding:
    """etcd's peer port wants a client's source address in its certificate."""
    check, names = Check("source", f"{node}/etcd-peer"), names_in(certificate)

    async def leads_to_source(name: str) -> bool:
        with trio.move_on_after(limits.PATIENCE), suppress(OSError):
            return source in await resolve(Address(name, 0))
        return False

    if not names:
        return check.ok("its certificate has no names, so etcd takes it from any address")
    resolvable = [name for name in names if not as_ip(name) and "*" not in name]
    if source in names or any(await each_of(resolvable, leads_to_source)):
        return check.ok(f"its certificate names {source}, from which the agent dials etcd")
    return check.fail(
        f"its certificate does not name {source}, from which the agent dials etcd, "
        f"so etcd rejects {node} as a peer; {_listed(names)}",
        f"add {_as_sans([source])} to its subjectAltName; {_advice(node)}",
    )


def names_in(certificate: x509.Certificate) -> list[str]:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (
        x509.ExtensionNotFound,
        x509.DuplicateExtension,
        x509.UnsupportedGeneralNameType,
        ValueError,
    ):
        return []
    ips = [str(as_ip(str(ip)) or ip) for ip in names.get_values_for_type(x509.IPAddress)]
    # An IP address written as a DNS name matches nothing, which is a common slip.
    hosts = [name.lower() for name in names.get_values_for_type(x509.DNSName)]
    return [*ips, *(f"DNS:{name}" if as_ip(name) else name for name in hosts)]


def covers(names: Sequence[str], host: str) -> bool:
    if ip := as_ip(host):
        return str(ip) in names
    return host in names or f"*.{host.partition('.')[2]}" in names


def _listed(names: Sequence[str]) -> str:
    return f"it has {', '.join(names) or 'no subjectAltName'}"


def _as_sans(hosts: Sequence[str]) -> str:
    return ",".join(f"{'IP' if as_ip(host) else 'DNS'}:{host}" for host in hosts)


def _advice(node: str) -> str:
    return f"`tunnel advertise {node} --for etcd` prints the commands"
