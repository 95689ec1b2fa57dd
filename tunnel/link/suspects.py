"""Which of a link's connections to doubt, when to give one up, and which to make the main one."""

from math import inf

from tunnel.limits import LEAVE_QUIC_AFTER
from tunnel.link.connection import Connection

Suspects = dict[Connection, float]  # and when each is to be dropped

_GRACE = 0.03  # answers to probes sent together arrive within this of each other
_SLOWER_BY = 0.5
_SHORTEST_COMPARED = 0.04  # added to a round trip, so that a host's own pauses decide nothing


def find_suspects(connections: list[Connection], before: Suspects, now: float) -> Suspects:
    """Suspicion alone drops nothing, since the whole network may be down. A suspect is dropped
    once another connection has shown that the other end can be reached.
    """
    suspects = [each for each in connections if now >= each.liveness.suspect_from]
    others = [each for each in connections if each not in suspects]
    return {
        each: min(before.get(each, inf), _drop_deadline(each, others, now)) if others else inf
        for each in suspects
    }


def is_much_slower(quic: Connection, tls: Connection, main: Connection | None) -> bool:
    """As when only UDP loses packets. An idle TLS connection may look better than it is, but
    once it is in use it is measured, and gives way again.
    """
    margin = _SLOWER_BY if main is quic else _SLOWER_BY / 2
    return quic.liveness.mean > tls.liveness.mean * (1 + margin) + margin * _SHORTEST_COMPARED


def _drop_deadline(suspect: Connection, others: list[Connection], now: float) -> float:
    since, patience = suspect.liveness.suspect_from, suspect.liveness.patience
    deadline = inf
    for other in others:
        if other.liveness.answered_at >= since:
            when = now + _GRACE + other.liveness.patience / 5
            if (suspect.transport, other.transport) == ("quic", "tls"):
                # After a blackout TLS may be the first back, with QUIC close behind.
                when = max(when + 2 * patience, since + max(LEAVE_QUIC_AFTER, 3 * patience))
            deadline = min(deadline, when)
    return deadline
