"""What to run so that one etcd member founds, joins or moves to a cluster across the tunnel."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from tunnel.address import Address
from tunnel.admin.status import Status
from tunnel.advertise import etcd_steps as steps
from tunnel.advertise.cluster import choose_way, find_node, nodes_with, proxies_of
from tunnel.advertise.etcd_urls import CLIENT, LOOPBACK, PEER, advertised, listening
from tunnel.errors import UsageError
from tunnel.protocol.directory import Directory, Node, Role


class Plan(Struct, frozen=True, kw_only=True):
    """`steps` say it all. The other fields hold the same facts for a unit file or a template."""

    node: str
    via: str
    peer_urls: tuple[str, ...]
    client_urls: tuple[str, ...]
    certificate_hosts: tuple[str, ...]
    flags: tuple[str, ...]
    environment: dict[str, str]
    steps: tuple[steps.Step, ...]
    notes: tuple[str, ...]

    def text(self) -> str:
        return "\n\n".join([*map(steps.comment, self.notes), *(s.text() for s in self.steps)])


def advise(
    status: Status,
    directory: Directory,
    name: str,
    via: str | None,
    *,
    members: Sequence[str] = (),
    existing: bool = False,
    tls: bool = True,
) -> Plan:
    """With neither `members` nor `existing`, the plan moves a member that already runs."""
    way = choose_way(via, "etcd", ("relay", "mesh", "proxy"))
    if way == "proxy" and not tls:
        raise UsageError("HTTPS_PROXY carries only TLS; for a plain-HTTP etcd use --via mesh")
    node = find_node(directory, name)
    moving = not members and not existing

    def urls(addresses: Iterable[Address]) -> tuple[str, ...]:
        return tuple(f"{'https' if tls else 'http'}://{address}" for address in addresses)

    def urls_of(member: Node, service: str) -> tuple[str, ...]:
        return urls(advertised(directory, member, service, way))

    peer_urls, client_urls = urls_of(node, PEER), urls_of(node, CLIENT)
    peer_listen, client_listen = (
        listening(status, node, service, on_lan=moving or way == "proxy")
        for service in (PEER, CLIENT)
    )
    cluster = [] if moving else _cluster(directory, node, members, existing)
    entries = [f"{each.name}={url}" for each in cluster for url in urls_of(each, PEER)]
    key_pair = steps.key_pair(name) if tls else None
    flags = (
        f"--name={name}",
        f"--listen-peer-urls={','.join(urls(peer_listen))}",
        f"--listen-client-urls={','.join(urls(client_listen))}",
        f"--initial-advertise-peer-urls={','.join(peer_urls)}",
        f"--advertise-client-urls={','.join(client_urls)}",
        *([f"--initial-cluster={','.join(entries)}"] if entries else []),
        f"--initial-cluster-state={'existing' if existing or moving else 'new'}",
        "--pre-vote=true",  # not 3.4's default; a member back from an outage forces no election
        *(_tls_flags(*key_pair) if key_pair else ()),
    )
    environment = proxies_of(status, name).environment(node.node_ips) if way == "proxy" else {}
    addresses = [*advertised(directory, node, PEER, way), *peer_listen, *client_listen]
    # Peers arrive from loopback, and etcd checks their source against their certificate.
    hosts = dict.fromkeys([*(each.host for each in addresses), *node.node_ips, LOOPBACK])
    certificate_hosts = tuple(host for host in hosts if host not in ("0.0.0.0", "::"))

    todo = []
    if tls and not moving and not existing and members[0] == name:
        todo.append(steps.make_authority())
    if tls:
        todo.append(steps.make_certificate(name, certificate_hosts))
    if moving:
        restart = f"On {name}: restart etcd with these flags, and with its present data directory."
        todo.append(steps.start(restart, flags, environment))
        if way != "proxy":
            client = steps.Client(urls(client_listen)[0], key_pair, environment)
            todo.append(steps.update(name, peer_urls, client))
            tunnel_only = urls(listening(status, node, PEER, on_lan=False))
            todo.append(steps.close_old_way(name, ",".join(tunnel_only)))
    else:
        todo.append(steps.start(f"On {name}: start etcd.", flags, environment))
    if existing:
        others = [url for each in cluster if each is not node for url in urls_of(each, CLIENT)]
        client = steps.Client(",".join(others), key_pair, environment)
        todo.insert(-1, steps.add_learner(name, ",".join(peer_urls), client))
        todo.append(steps.promote(name, client))

    return Plan(
        node=name,
        via=way,
        peer_urls=peer_urls,
        client_urls=client_urls,
        certificate_hosts=certificate_hosts,
        flags=flags,
        environment=environment,
        steps=tuple(todo),
        notes=(_summary(node, cluster, members, existing), *_needs(status, name, way, tls)),
    )


def _cluster(
    directory: Directory, node: Node, members: Sequence[str], existing: bool
) -> list[Node]:
    """Everyone in --initial-cluster."""
    if len(set(members)) < len(members):
        raise UsageError("--members names a node twice; name each member once")
    if not existing and node.name not in members:
        raise UsageError(f"--members must include {node.name}; to join them, add --existing")
    if members:
        named = [find_node(directory, member) for member in members]
    else:
        named = [n for n in nodes_with(directory, PEER) if n.key and n.role is Role.MEMBER]
    others = [each for each in named if each.name != node.name]
    if existing and not others:
        raise UsageError(f"there is no other member for {node.name} to join; use --members")
    return sorted([*others, node], key=lambda each: each.name)


def _tls_flags(certificate: str, key: str) -> Iterator[str]:
    for side in ("", "peer-"):
        yield f"--{side}cert-file={certificate}"
        yield f"--{side}key-file={key}"
        yield f"--{side}trusted-ca-file={steps.CA_CERTIFICATE}"
        yield f"--{side}client-cert-auth=true"


def _summary(node: Node, cluster: Sequence[Node], members: Sequence[str], existing: bool) -> str:
    if existing:
        others = ", ".join(each.name for each in cluster if each is not node)
        doubt = "" if members else " If those are not its members, name them with --members."
        return f"{node.name} joins the etcd cluster of {others}.{doubt}"
    if cluster:
        return f"{node.name} founds an etcd cluster of {', '.join(each.name for each in cluster)}."
    return (
        f"{node.name} is already in an etcd cluster, and moves onto the tunnel. "
        "For a new cluster use --members, and for a new member --existing."
    )


def _needs(status: Status, name: str, way: str, tls: bool) -> Iterator[str]:
    if way == "mesh":
        yield "The agent of every member must run with --mesh."
    elif way == "proxy":
        yield f"The agent of {name} must run with --proxy {proxies_of(status, name).address}."
    elif not tls:
        yield (
            "The relay must run with --allow members, which opens this etcd to all who share the "
            "public address of a member, and its bytes reach the relay unencrypted. "
            "Prefer --via mesh."
        )
