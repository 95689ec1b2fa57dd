"""Which directory an agent believes, when its relays disagree."""

from collections.abc import Sequence

from msgspec.structs import replace

from tunnel.protocol.directory import Directory, Role


def believe(online: Sequence[Directory], offline: Sequence[Directory]) -> Directory:
    """The newest, so that a stale relay cannot undo a revocation.

    Relays that each read their own YAML have no common version. Among equals that are online, a
    node therefore gets only what all of them grant.
    """
    newest = max((*online, *offline), key=lambda directory: directory.version)
    nodes = dict(newest.nodes)
    for other in online:
        if other is newest or other.version != newest.version:
            continue
        for name, node in {**other.nodes, **nodes}.items():
            ours, theirs = nodes.get(name), other.nodes.get(name)
            if not ours or not theirs or theirs.revoked or theirs.key != ours.key:
                nodes[name] = replace(node, revoked=True)
            elif theirs.role != ours.role:
                nodes[name] = replace(node, role=Role.WORKER)
    return replace(newest, nodes=nodes)
