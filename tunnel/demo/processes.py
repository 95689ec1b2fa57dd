"""Child processes that log to files, and that end with this process however it ends."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from tunnel.errors import TunnelError

PATIENCE_SECONDS = 30.0  # for anything that should take a second, on a machine that is busy
POLL_SECONDS = 0.02

# Its input ends when this process does, even by SIGKILL.
_WATCHDOG = 'trap "" HUP INT TERM; read _; kill -KILL "-$1"; sleep 0.2; rm -rf "$2"'

T = TypeVar("T")


class Timeout(TunnelError):
    """What was waited for did not happen."""


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = PATIENCE_SECONDS) -> T:
    """The first true value of `condition`."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        if waited > timeout:
            raise Timeout(f"waited {timeout:g} s for {what}")
        time.sleep(max(POLL_SECONDS, min(waited / 20, 0.25)))
    return value


class Process:
    def __init__(self, name: str, popen: "subprocess.Popen[bytes]", log_file: Path) -> None:
        self.name = name
        self.popen = popen
        self.pid = popen.pid
        self.log_file = log_file

    @property
    def running(self) -> bool:
        return self.popen.poll() is None

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def wait_for(
        self, condition: Callable[[], T | None], what: str, timeout: float = PATIENCE_SECONDS
    ) -> T:
        """Like `wait_for`, but fails at once if this process exits first."""

        def while_running() -> T | None:
            exited = not self.running
            if (value := condition()) or not exited:
                return value
            last_line = self.log().strip().rpartition("\n")[2]
            raise TunnelError(f"{self.name} exited with {self.popen.returncode}: {last_line}")

        return wait_for(while_running, f"{what} ({self.name})", timeout)

    def wait_for_log(self, text: str, timeout: float = PATIENCE_SECONDS) -> None:
        self.wait_for(lambda: text in self.log(), f"{text!r} in the log", timeout)

    def wait(self, timeout: float = PATIENCE_SECONDS) -> int:
        return self.popen.wait(timeout)

    def signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def stop(self) -> int:
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self) -> None:
        """SIGKILL, to its descendants too."""
        if self.running:
            for child in psutil.Process(self.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            self.popen.kill()
        self.wait()


class ProcessGroup:
    """Owns processes and a scratch folder. A watchdog removes both if `close` is never reached."""

    def __init__(self, path: str) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="tunnel-"))
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("TUNNEL_", "ETCD")) and not name.upper().endswith("_PROXY")
        } | {"PATH": path}
        self.processes: list[Process] = []
        self._numbers = itertools.count(1)
        # The leader is never reaped before the end, so the group's number cannot be reused.
        self._leader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0)
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, "watchdog", str(self._leader.pid), self.folder],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def start(
        self,
        name: str,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        stdin: int = subprocess.DEVNULL,
        stdout: int | None = None,
        pass_fds: Sequence[int] = (),
    ) -> Process:
        log_file = self.folder / f"{next(self._numbers)}.log"
        with log_file.open("ab") as log:
            popen = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=log if stdout is None else stdout,
                stderr=log,
                cwd=self.folder,
                env={**self.environment, **(env or {})},
                pass_fds=pass_fds,
                process_group=self._leader.pid,
            )
        self.processes.append(Process(name, popen, log_file))
        return self.processes[-1]

    def run(
        self, argv: Sequence[str], env: Mapping[str, str], input: str, timeout: float
    ) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            argv,
            input=input,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            cwd=self.folder,
            env={**self.environment, **env},
            process_group=self._leader.pid,
        )

    def close(self) -> None:
        for process in reversed(self.processes):
            process.kill()
        os.killpg(self._leader.pid, signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)
        self._watchdog.kill()
        for popen in (self._watchdog, self._leader, *(each.popen for each in self.processes)):
            with contextlib.suppress(BrokenPipeError), popen:  # closes its pipes and reaps it
                pass
