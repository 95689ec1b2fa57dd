"""Which of a link's connections are silent, and when to give each of them up.

Silence alone condemns nothing, since the whole network may be down. A silent connection is dropped
once another, a witness, has shown that the other end can be reached.
"""

from collections.abc import Sequence
from math import inf

from tunnel.limits import LEAVE_QUIC_AFTER
from tunnel.links.connection import Connection

Suspects = dict[Connection, float]  # and when each is to be dropped

_GRACE = 0.03  # answers to probes sent together arrive within this of each other


def find_suspects(connections: Sequence[Connection], before: Suspects, now: float) -> Suspects:
    silent = [each for each in connections if each.liveness.is_suspect(now)]
    if len(silent) == len(connections):
        return dict.fromkeys(silent, inf)
    return {each: min(before.get(each, inf), _doom(each, connections, now)) for each in silent}


def _doom(suspect: Connection, witnesses: Sequence[Connection], now: float) -> float:
    """When to drop `suspect`, given who else has been heard since it became one."""
    silence = suspect.liveness
    doom = inf
    for witness in witnesses:
        if witness.liveness.heard_at >= silence.asked_at + silence.patience:
            when = now + _GRACE + witness.liveness.patience / 5
            if (suspect.transport, witness.transport) == ("quic", "tls"):
                leave_at = silence.asked_at + max(LEAVE_QUIC_AFTER, 4 * silence.patience)
                # After a blackout TLS may be the first back, with QUIC close behind.
                when = max(when + 2 * silence.patience, leave_at)
            doom = min(doom, when)
    return doom
