"""Lays a status out as plain text. No cell is cut, wrapped or read as markup."""

import time
from collections.abc import Iterable, Iterator, Sequence

from tunnel.admin.status import NodeStatus, RelayStatus, Status
from tunnel.events import Problem
from tunnel.printable import printable

SHOWN_PROBLEMS = 5  # these two keep a cluster on one screen; --json has the rest
SHOWN_SERVICES = 6
_QUALITY = ("RTT", "JITTER", "LOSS")


def render(status: Status, before: Status | None = None) -> str:
    """With `before`, an earlier status, traffic is shown as rates."""
    sections = (_headline(status), _relays(status), _nodes(status, before), _problems(status))
    return "\n\n".join(filter(None, sections))


def _headline(status: Status) -> str:
    lines = [
        f"{status.role} {status.name}: {'ready' if status.ready else 'not ready'}, "
        f"up {_span(status.uptime_s)}, flows {status.flows}, version {status.version}"
    ]
    if status.relay and status.relay.follows:
        lines.append(f"follows {status.relay.follows}, which takes invites and changes")
    if status.relay and not status.relay.store.healthy:
        lines.append(f"serving from the last copy of the registry: {status.relay.store.error}")
    return "\n".join(map(printable, lines))


def _relays(status: Status) -> str:
    if status.relay or not status.relays:
        return ""
    rows = (
        [r.address, _online(r.online), r.transport, *_quality(r), str(r.lanes), r.error]
        for r in status.relays
    )
    return table(["RELAY", "STATE", "LINK", *_QUALITY, "LANES", "ERROR"], rows)


def _nodes(status: Status, before: Status | None) -> str:
    if not status.nodes:
        return "no nodes yet; run: tunnel invite NAME --role member" if status.relay else ""
    rows = [
        [
            node.name,
            node.role,
            _state(node),
            node.transport,
            "self" if node.name == status.name else node.path,
            *_quality(node),
            str(node.flows),
            *_traffic(node, status, before),
            node.source,
        ]
        for node in status.nodes
    ]
    heading = ["NODE", "ROLE", "STATE", "LINK", "PATH", *_QUALITY]
    heading += ["FLOWS", "SENT", "RECEIVED", "FROM"]
    if any(node.network for node in status.nodes):
        heading.insert(2, "IP")
        for row, node in zip(rows, status.nodes, strict=True):
            row.insert(2, node.ip if node.network else None)
    tables = [table(heading, rows)]
    if errors := [[n.name, _dated(n.last_error)] for n in status.nodes if n.last_error]:
        tables.append(table(["NODE", "LAST ERROR"], errors))
    if before is None and (services := list(_services(status))):
        tables.append(table(["SERVICE", "ADDRESS", "STATE"], services))
    return "\n\n".join(tables)


def _services(status: Status) -> Iterator[list[str | None]]:
    for node in status.nodes:
        for name, service in list(node.services.items())[:SHOWN_SERVICES]:
            yield [f"{node.name}/{name}", service.address, service.state]
        if (more := len(node.services) - SHOWN_SERVICES) > 0:
            yield [f"{node.name}/...", f"{more} more in --json", None]


def _problems(status: Status) -> str:
    shown = [node.last_error for node in status.nodes]
    problems = [problem for problem in status.problems if problem not in shown]
    rows = [[problem.event, _dated(problem)] for problem in problems[-SHOWN_PROBLEMS:]]
    return table(["EVENT", "RECENT PROBLEM"], rows) if rows else ""


def _state(node: NodeStatus) -> str:
    if node.revoked:
        return "revoked"
    return _online(node.online) if node.joined else "invited"


def _traffic(node: NodeStatus, status: Status, before: Status | None) -> list[str | None]:
    if before is None:
        return [_size(node.bytes_sent), _size(node.bytes_received)]
    earlier, seconds = before.node(node.name), status.uptime_s - before.uptime_s
    if earlier is None or before.pid != status.pid or seconds <= 0:
        return [None, None]
    moved = (node.bytes_sent - earlier.bytes_sent, node.bytes_received - earlier.bytes_received)
    return [f"{_size(round(max(count, 0) / seconds))}/s" for count in moved]


def _size(count: int) -> str:
    for unit, power in (("PB", 15), ("TB", 12), ("GB", 9), ("MB", 6), ("kB", 3)):
        if count >= 10**power:
            return f"{count / 10**power:,.1f} {unit}"
    return "1 byte" if count == 1 else f"{count} bytes"


def _online(online: bool) -> str:
    return "online" if online else "offline"


def _quality(path: NodeStatus | RelayStatus) -> list[str | None]:
    loss = None if path.loss is None else f"{path.loss:.1%}"
    return [milliseconds(path.rtt_ms), milliseconds(path.jitter_ms), loss]


def milliseconds(figure: float | None) -> str | None:
    return None if figure is None else f"{figure:.1f} ms"


def _dated(problem: Problem) -> str:
    return f"{_span(max(time.time() - problem.time, 0))} ago: {problem.message}"


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"


def table(heading: Sequence[str], rows: Iterable[Sequence[str | None]]) -> str:
    lines = [heading, *([printable(cell or "-") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
