"""Writes settings back as plain data under their YAML keys, with no secret in it."""

from typing import Any

from tunnel.config.agent import Exposed, Forward
from tunnel.config.common import CommonSettings
from tunnel.config.definition import definitions
from tunnel.config.endpoints import Allow
from tunnel.config.relay import Sni
from tunnel.config.values import Secret
from tunnel.protocol.directory import Node


def effective(settings: CommonSettings) -> dict[str, Any]:
    return {each.key: _plain(getattr(settings, each.field)) for each in definitions(type(settings))}


def _plain(value: object) -> Any:
    match value:
        case Secret():
            return repr(value)
        case None | bool():
            return value
        case float():
            return f"{value:.3f}".rstrip("0").removesuffix(".") + "s"
        case range():
            return f"{value[0]}-{value[-1]}"
        case Allow():
            return list(value.words())
        case Sni(address, service):
            return f"{address}={service}"
        case Exposed(name, address):
            return f"{name}={address}" if address else name
        case Forward(address, targets):
            return f"{address}={','.join(map(str, targets))}"
        case (Node(), *_):
            return {node.name: _declaration(node) for node in value if isinstance(node, Node)}
        case tuple():
            return [_plain(item) for item in value]
    return str(value)


def _declaration(node: Node) -> dict[str, Any]:
    return {
        "key": node.key,
        "role": node.role.value,
        "ports": {service.name: service.port for service in node.services},
        "node-ip": list(node.node_ips),
        "address": node.address,
        "number": node.number or None,
        "revoked": node.revoked,
    }
