"""Works out from a file's keys whether it configures a relay or an agent."""

from pathlib import Path

from tunnel.config.agent import AgentSettings
from tunnel.config.common import CommonSettings
from tunnel.config.definition import definitions
from tunnel.config.document import read_document
from tunnel.config.relay import RelaySettings
from tunnel.config.sections import pairs_of
from tunnel.config.values import near_miss

KINDS: dict[str, type[CommonSettings]] = {"agent": AgentSettings, "relay": RelaySettings}


def kind_of(path: Path) -> str:
    """The kind that knows more of the keys, misspelt ones included. A tie goes to the agent."""
    known = {
        name: {key for definition in definitions(kind) for key in definition.keys}
        for name, kind in KINDS.items()
    }
    every = set.union(*known.values())
    # A file with more keys than there are is wrong whichever kind it is.
    pairs = list(pairs_of(path, read_document(path)))[: len(every)]
    meant = [near_miss(pair.key, every) for pair in pairs]
    return max(KINDS, key=lambda name: sum(key in known[name] for key in meant))
