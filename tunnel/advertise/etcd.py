"""Runbooks for an etcd member: found, join, replace, move, restore and renew. And a client's."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct

from tunnel.address import as_ip
from tunnel.admin.status import Status
from tunnel.advertise import etcd_certificates as certificates
from tunnel.advertise import etcd_steps as steps
from tunnel.advertise.cluster import choose_way, find_node, nodes_with
from tunnel.advertise.etcd_member import MemberConfig
from tunnel.advertise.etcd_urls import CLIENT, PEER, advertised
from tunnel.advertise.shell import Step, comment
from tunnel.errors import UsageError
from tunnel.protocol.directory import Directory, Node, Role

_WHERE = "On each machine, paste as root in one directory that etcd will keep, like /var/lib/etcd."


class Runbook(Struct, frozen=True, kw_only=True):
    """`steps` say it all. The other fields hold the same facts for a unit file or a template."""

    node: str
    via: str
    peer_urls: tuple[str, ...] = ()
    client_urls: tuple[str, ...] = ()
    certificate_hosts: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    environment: dict[str, str] = {}
    steps: tuple[Step, ...]
    notes: tuple[str, ...]

    def text(self) -> str:
        return "\n\n".join(["\n".join(map(comment, self.notes)), *(s.text() for s in self.steps)])


def advise(
    status: Status,
    directory: Directory,
    name: str,
    via: str | None,
    *,
    members: Sequence[str] | None = None,
    existing: bool = False,
    replace: bool = False,
    restore: Path | None = None,
    renew: bool = False,
    old_relay: str | None = None,
    tls: bool = True,
) -> Runbook:
    """With none of the options, the runbook moves a member that already runs."""
    if sum(map(bool, (existing or replace, restore, renew, old_relay))) > 1:
        raise UsageError("give only one of --existing, --replace, --restore, --renew, --old-relay")
    if members and (renew or old_relay):
        raise UsageError("--renew and --old-relay take no --members")
    node = find_node(directory, name)
    if node.role is Role.CLIENT:
        if existing or replace or restore or old_relay:
            raise UsageError(f"{name} is a client; give it no option but --members or --no-tls")
        choose_way(via, "a client", ("mesh",))
        return _connect(MemberConfig(status, directory, node, "mesh", tls), members or ())
    member = MemberConfig(status, directory, node, via, tls)
    if renew:
        return _renew(member)
    if existing or replace:
        return _join(member, members or (), replace)
    if restore:
        return _restore(member, members or (), str(restore))
    if members:
        return _found(member, members)
    return _leave_old_relay(member, old_relay) if old_relay else _move(member)


def _found(member: MemberConfig, members: Sequence[str]) -> Runbook:
    name, cluster = member.name, _founders(member, members)
    flags = _new_member_flags(member, cluster, "new")
    hosts, first = member.certificate_hosts(), members[0] == name
    todo = [certificates.make_authority()] if first and member.key_pair else []
    todo += _certify(member, hosts, beside_authority=first)
    todo += [_configure(member, flags), steps.start(name), _check_health(member)]
    return _runbook(
        member, f"{name} founds an etcd cluster of {_names(cluster)}.", todo, flags, hosts
    )


def _join(member: MemberConfig, members: Sequence[str], replace: bool) -> Runbook:
    name = member.name
    others = _others(member, members)
    cluster = sorted([*others, member.node], key=lambda each: each.name)
    flags, hosts = _new_member_flags(member, cluster, "existing"), member.certificate_hosts()
    client = steps.Etcdctl(member.urls(CLIENT, *others), member.key_pair, member.environment)
    todo = _certify(member, hosts) + ([steps.remove(name, client)] if replace else [])
    todo += [
        steps.add_learner(name, member.urls(PEER, member.node), client),
        _configure(member, flags),
        steps.start(name),
        steps.promote(name, client),
        _check_health(member),
    ]
    summary = f"{name} joins the etcd cluster of {_names(others)}"
    summary += f", in place of the dead member {name}." if replace else "."
    summary += "" if members else " If those are not its members, name them with --members."
    return _runbook(member, summary, todo, flags, hosts)


def _move(member: MemberConfig) -> Runbook:
    name = member.name
    flags = _moving_flags(member, on_lan=True)
    hosts = member.certificate_hosts(*(relay.host for relay in member.directory.relays))
    todo = _change_urls(member, flags, hosts)
    if member.way != "proxy":
        todo.append(steps.close_old_way(name, member.listen_urls(PEER)))
    summary = (
        f"{name} is already in an etcd cluster, and moves onto the tunnel. "
        "For a new cluster use --members, and for a new member --existing."
    )
    return _runbook(member, summary, todo, flags, hosts)


def _leave_old_relay(member: MemberConfig, old_ip: str) -> Runbook:
    directory = member.directory
    relays = [relay.host for relay in directory.relays]
    if old_ip in relays or not relays:
        raise UsageError(
            f"{old_ip} is still listed as a relay; start the relay at its new address, and wait "
            "until `tunnel status` shows that alone"
        )
    relays = [host for host in relays if not as_ip(host) or (":" in host) == (":" in old_ip)]
    if not relays:
        raise UsageError(
            f"traffic for {old_ip} can be redirected only to an address of the same IP version; "
            "give a relay one with --public"
        )
    ports = [
        advertised(directory, node, service, "mesh")[0].port
        for service in (PEER, CLIENT)
        for node in nodes_with(directory, service)
        if node.role is Role.MEMBER
    ]
    flags, hosts = _moving_flags(member, on_lan=False), member.certificate_hosts(old_ip)
    todo = [
        steps.redirect(old_ip, relays[0], sorted(ports)),
        *_change_urls(member, flags, hosts),
        steps.end_redirect(_local_client(member)),
    ]
    return _runbook(member, f"{member.name} drops its etcd URLs at {old_ip}.", todo, flags, hosts)


def _restore(member: MemberConfig, members: Sequence[str], snapshot: str) -> Runbook:
    name, cluster = member.name, _founders(member, members)
    unpack = steps.restore(name, snapshot, member.identity_flags(cluster))
    summary = f"{name} restores the etcd cluster of {_names(cluster)}. Later writes are dropped."
    return _runbook(member, summary, [unpack, steps.restart(name), _check_health(member)])


def _renew(member: MemberConfig) -> Runbook:
    if not member.key_pair:
        raise UsageError("with --no-tls there is no certificate to renew")
    todo = (*certificates.renew(member.name), _check_health(member))
    return Runbook(node=member.name, via=member.way, steps=todo, notes=(_WHERE,))


def _connect(client: MemberConfig, members: Sequence[str]) -> Runbook:
    """Every member's certificate names loopback, so --mesh suits a cluster of any way."""
    cluster = _others(client, members)
    urls = client.urls(CLIENT, *cluster)
    variables = steps.Etcdctl(urls, client.key_pair).variables()
    return Runbook(
        node=client.name,
        via=client.way,
        client_urls=urls,
        environment=variables,
        steps=(*_certify(client, ()), steps.export(client.name, variables)),
        notes=(f"{client.name} is a client of {_names(cluster)}. Its agent must run with --mesh.",),
    )


def _runbook(
    member: MemberConfig,
    summary: str,
    todo: Sequence[Step],
    flags: tuple[str, ...] = (),
    hosts: tuple[str, ...] = (),
) -> Runbook:
    return Runbook(
        node=member.name,
        via=member.way,
        peer_urls=member.urls(PEER, member.node),
        client_urls=member.urls(CLIENT, member.node),
        certificate_hosts=hosts,
        flags=flags,
        environment=member.environment,
        steps=tuple(todo),
        notes=(summary, member.requirement(), _WHERE),
    )


def _named(member: MemberConfig, members: Sequence[str]) -> list[Node]:
    if len(set(members)) < len(members):
        raise UsageError("--members names a node twice; name each member once")
    return [find_node(member.directory, name) for name in sorted(members)]


def _others(member: MemberConfig, members: Sequence[str]) -> list[Node]:
    """Those that are named, or else all that have joined the tunnel."""
    joined = (n for n in nodes_with(member.directory, CLIENT) if n.key and n.role is Role.MEMBER)
    others = [each for each in _named(member, members) or joined if each.name != member.name]
    if not others:
        raise UsageError(f"there is no other member for {member.name} to reach; use --members")
    return others


def _founders(member: MemberConfig, members: Sequence[str]) -> list[Node]:
    if not members:
        raise UsageError("name all members of the cluster with --members")
    if member.name not in members:
        raise UsageError(f"--members must include {member.name}; to join them, add --existing")
    return _named(member, members)


def _names(nodes: Iterable[Node]) -> str:
    return ", ".join(node.name for node in nodes)


def _new_member_flags(member: MemberConfig, cluster: Sequence[Node], state: str) -> tuple[str, ...]:
    data = f"--data-dir={steps.data_directory(member.name)}"
    identity = member.identity_flags(cluster)
    return (*identity, f"--initial-cluster-state={state}", data, *member.serving_flags())


def _moving_flags(member: MemberConfig, *, on_lan: bool) -> tuple[str, ...]:
    """With no --initial-cluster, a wrong data directory cannot found a cluster by mistake."""
    serving = member.serving_flags(on_lan=on_lan)
    return (*member.identity_flags(()), "--initial-cluster-state=existing", *serving)


def _certify(
    member: MemberConfig, hosts: Sequence[str], *, beside_authority: bool = False
) -> list[Step]:
    issue = certificates.issue(member.name, hosts, beside_authority=beside_authority)
    return issue if member.key_pair else []


def _configure(member: MemberConfig, flags: Sequence[str]) -> Step:
    return steps.configure(f"On {member.name}: save etcd's flags.", flags, member.environment)


def _change_urls(member: MemberConfig, flags: Sequence[str], hosts: Sequence[str]) -> list[Step]:
    name = member.name
    explanation = (
        f"On {name}: save etcd's flags. If it is not started by {steps.SCRIPT}, put them where "
        "its flags are, and keep its data directory."
    )
    configure = steps.configure(explanation, flags, member.environment)
    todo = [*_certify(member, hosts), configure, steps.restart(name), _check_health(member)]
    if member.way != "proxy":
        todo.append(steps.update(name, member.urls(PEER, member.node), _local_client(member)))
    return todo


def _local_client(member: MemberConfig) -> steps.Etcdctl:
    return steps.Etcdctl(member.listen_urls(CLIENT)[:1], member.key_pair)


def _check_health(member: MemberConfig) -> Step:
    return steps.check_health(member.name, _local_client(member))
