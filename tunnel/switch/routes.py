"""The choice among the ways to another agent."""

from collections.abc import Sequence
from typing import NamedTuple

from tunnel.links.link import Link
from tunnel.protocol.messages import Sighting

_STICKINESS = 0.001  # with a tenth of the round trip: what a way must gain to be worth a move
_DRAINING = 1000.0


class Route(NamedTuple):
    link: Link
    rtt: float
    sighting: Sighting | None = None  # None on a direct link
    draining: bool = False

    @property
    def has_lanes(self) -> bool:
        return bool(self.sighting and self.sighting.lanes and self.link.has_tls)


def best_route(routes: Sequence[Route], current: object) -> Route | None:
    """The quickest. A tie goes to a direct link, which needs no relay, then to the one in use."""

    def cost(route: Route) -> float:
        favours = (route.link is current) + 2 * (route.sighting is None)
        margin = _STICKINESS + route.rtt / 10
        return route.rtt - favours * margin + route.draining * _DRAINING

    return min(routes, key=cost, default=None)


def best_bulk_route(routes: Sequence[Route], best: Route, current: object) -> Route:
    """A direct link is QUIC alone, which in Python is far slower than a relay's lanes,
    unless `bulk.py` has found otherwise.
    """
    if best.sighting:
        return best
    return best_route([r for r in routes if r.has_lanes and not r.draining], current) or best
