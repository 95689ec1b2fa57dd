"""Gives each node the number from which its address and pod subnet follow."""

from collections.abc import Iterator
from functools import partial
from itertools import filterfalse

from msgspec.structs import replace

from tunnel.errors import TunnelError, UsageError
from tunnel.protocol.directory import Node
from tunnel.registry.ledger import Ledger
from tunnel.registry.limits import MAX_NODES


def with_number(ledger: Ledger, node: Node) -> Node:
    return replace(node, number=next(_free(ledger))) if _needs_one(node) else node


def number_all(ledger: Ledger) -> None:
    free = _free(ledger)
    for name, record in sorted(ledger.nodes.items()):
        if _needs_one(record.node):
            ledger.edit(name, number=next(free))


def give_back(ledger: Ledger, number: int) -> None:
    if number:
        earlier = [each for each in ledger.network.freed if each != number][-MAX_NODES:]
        ledger.put_network(replace(ledger.network, freed=(*earlier, number)))


def set_ranges(ledger: Ledger, nodes: str | None, pods: str | None) -> None:
    """A range that is not given stays as it is."""
    old = ledger.network.ranges
    new = replace(old, nodes=nodes or old.nodes, pods=pods or old.pods)
    if new == old:
        return
    new.check()
    for name, record in list(ledger.nodes.items()):
        node = record.node
        if node.network and not node.revoked:
            raise UsageError(
                f"{name} runs --network in node-cidr {old.nodes} and pod-cidr {old.pods}; keep "
                "those, or first take --network off every agent"
            )
        if node.number not in new.numbers:
            ledger.edit(name, number=0)
    ledger.put_network(replace(ledger.network, ranges=new))


def _free(ledger: Ledger) -> Iterator[int]:
    """The longest free first, since others may still hold a released node's address."""
    ranges, freed = ledger.network.ranges, ledger.network.freed
    unheld = partial(filterfalse, ledger.numbers.__contains__)
    yield from unheld(filterfalse(set(freed).__contains__, ranges.numbers))
    yield from unheld(number for number in freed if number in ranges.numbers)
    raise TunnelError(
        f"node-cidr {ranges.nodes} and pod-cidr {ranges.pods} have room for {len(ranges.numbers)} "
        "nodes; widen them, or free an address with `tunnel node NAME --release`"
    )


def _needs_one(node: Node) -> bool:
    return node.role.serves and not node.number
