"""The state directory: the lock that gives it to one process, and the way to its socket."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tunnel.errors import TunnelError

SOCKET_NAME = "admin.sock"


@contextmanager
def hold_state(state: Path) -> Iterator[None]:
    """Make `state` and keep other processes out. The kernel frees the lock, even on kill -9."""
    with ExitStack() as stack:
        try:
            state.mkdir(mode=0o700, parents=True, exist_ok=True)
            directory = os.open(state, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, directory)
            fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TunnelError(
                f"another tunnel process is using {state}; stop it or choose another --state"
            ) from None
        except OSError as error:
            raise TunnelError(
                f"cannot use {state} as a directory ({error.strerror}); choose another --state"
            ) from error
        yield


@contextmanager
def socket_path(state: Path) -> Iterator[str]:
    """A name for the admin socket that fits the kernel's 107 bytes, however deep `state` is."""
    directory = os.open(state, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{SOCKET_NAME}"
    finally:
        os.close(directory)
