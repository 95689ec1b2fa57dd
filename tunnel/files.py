"""Files that only their owner may read, and that a crash never leaves half written."""

import os
import tempfile
from pathlib import Path

from tunnel.errors import TunnelError


def write_private(path: Path, content: bytes, *, replace: bool = True) -> None:
    """Write `path` whole or not at all. Without `replace`, a file that exists is kept."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            (os.replace if replace else os.link)(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        _sync_directory(path.parent)
    except OSError as error:
        if replace or not path.exists():
            raise TunnelError(
                f"cannot write {path} ({error.strerror}); free some space or choose another --state"
            ) from error


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
