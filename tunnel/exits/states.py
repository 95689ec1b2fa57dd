"""The file that remembers which services have ever answered, so that a dead one is a fault."""

from pathlib import Path

import msgspec

FILE_NAME = "services.json"


def read_used(state: Path) -> frozenset[str]:
    """The services that have answered in an earlier run. Losing the file costs only that."""
    try:
        return msgspec.json.decode((state / FILE_NAME).read_bytes(), type=frozenset[str])
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return frozenset()
