"""A relay's settings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from msgspec import Struct, field, structs

from tunnel.address import ALL_ADDRESSES, Address
from tunnel.config.common import CommonSettings, Listener, default_state, state_setting
from tunnel.config.definition import Conflict, Setting
from tunnel.config.endpoints import (
    LINK_PORT,
    Allow,
    collect_sources,
    parse_link_address,
    parse_listener,
    parse_port_range,
    parse_public,
    parse_relay,
    parse_source,
    parse_store_url,
)
from tunnel.config.nodes import NodeSettings, check_nodes, declared_node
from tunnel.config.values import parse_name, parse_path, parse_secret
from tunnel.errors import UsageError
from tunnel.protocol.directory import Node
from tunnel.protocol.ranges import Ranges, parse_range

_IN_STATE = Path()


class Sni(Struct, frozen=True):
    address: Address
    service: str


def _parse_sni(text: str) -> Sni:
    address, equals, service = text.partition("=")
    if not equals:
        raise UsageError(f"{text!r} names no service; write HOST:PORT=SERVICE")
    return Sni(parse_listener(address), parse_name(service))


class RelaySettings(CommonSettings, frozen=True, kw_only=True):
    public: Annotated[
        str,
        Setting(
            "HOST[:PORT]",
            parse_public,
            "What agents and clients dial. Add the port only if a NAT maps it to another.",
        ),
    ]
    join: Annotated[
        str | None,
        Setting("TOKEN", parse_secret, "Follow the relay that made this token; needed only once."),
    ] = None
    listen: Annotated[
        Address,
        Setting("HOST:PORT", parse_link_address, "Where agents link, on UDP and TCP.", ":4433"),
    ] = Address(ALL_ADDRESSES, LINK_PORT)
    ports: Annotated[
        range,
        Setting("LOW-HIGH", parse_port_range, "The virtual ports to give out.", "20000-29999"),
    ] = range(20000, 30000)
    node_cidr: Annotated[
        str | None,
        Setting(
            "CIDR",
            parse_range,
            "Where node addresses come from. The registry remembers it.",
            Ranges().nodes,
        ),
    ] = None
    pod_cidr: Annotated[
        str | None,
        Setting(
            "CIDR",
            parse_range,
            "Where each node's /24 for pods comes from. The registry remembers it.",
            Ranges().pods,
        ),
    ] = None
    allow: Annotated[
        Allow,
        Setting(
            "CIDR|members",
            parse_source,
            "Admit these sources to every service, even to one that lets anonymous clients in.",
            collect=collect_sources,
        ),
    ] = Allow()
    sni: Annotated[
        tuple[Sni, ...],
        Setting(
            "HOST:PORT=SERVICE",
            _parse_sni,
            "Share a port among nodes; the TLS server name picks the node.",
            collect=tuple,
            pairs=True,
        ),
    ] = ()
    state: Annotated[Path, state_setting("relay")] = field(
        default_factory=lambda: default_state("relay")
    )
    key: Annotated[
        Path,
        Setting(
            "FILE",
            parse_path,
            "The relay's key, made if missing. Several relays share one.",
            "STATE/key",
        ),
    ] = _IN_STATE
    store: Annotated[
        tuple[str, ...],
        Setting(
            "URL",
            parse_store_url,
            "Keep the registry in the etcd at these client URLs, in place of SQLite.",
            collect=tuple,
        ),
    ] = ()
    store_ca: Annotated[
        Path | None, Setting("FILE", parse_path, "The CA that signed the store's certificate.")
    ] = None
    store_cert: Annotated[
        Path | None, Setting("FILE", parse_path, "The client certificate to show the store.")
    ] = None
    store_key: Annotated[
        Path | None, Setting("FILE", parse_path, "The key of that client certificate.")
    ] = None
    relays: Annotated[
        tuple[Address, ...],
        Setting(
            "HOST[:PORT]",
            parse_relay,
            "Every relay that shares this key and these declared nodes.",
            collect=tuple,
        ),
    ] = ()
    nodes: Annotated[
        tuple[Node, ...],
        Setting(
            "NAME",
            declared_node,
            "Nodes declared by key, which need no invite.",
            entries=NodeSettings,
        ),
    ] = ()

    def __post_init__(self) -> None:
        if self.key is _IN_STATE:
            structs.force_setattr(self, "key", self.state / "key")

    @property
    def public_address(self) -> Address:
        return parse_relay(self.public, self.listen.port)

    @property
    def own_ports(self) -> frozenset[int]:
        """The ports that the relay itself listens on, which no service may be given."""
        return frozenset(address.port for address in self.tcp_addresses)

    def listeners(self) -> Iterator[Listener]:
        yield from (Listener("sni", sni.address) for sni in self.sni)
        yield from super().listeners()
        yield Listener("listen", self.listen)

    def check(self) -> None:
        super().check()
        check_nodes(self.nodes, (self.public_address, *self.relays), self.own_ports)
        if self.join and (self.store or self.relays):
            raise Conflict(
                "join", "a relay that follows another needs no store or relays; drop them"
            )
        if self.node_cidr and self.pod_cidr:
            try:
                Ranges(self.node_cidr, self.pod_cidr).check()
            except UsageError as error:
                raise Conflict("pod_cidr", str(error)) from error
        for name in ("store_ca", "store_cert", "store_key"):
            if getattr(self, name) and not any(url.startswith("https:") for url in self.store):
                raise Conflict(name, "has no effect without an https:// store; add one")
        if self.store_cert and not self.store_key:
            raise Conflict("store_cert", "needs store-key too")
        if self.store_key and not self.store_cert:
            raise Conflict("store_key", "needs store-cert too")
