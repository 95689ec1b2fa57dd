"""A pretend machine: network, mount and host-name namespaces that one idle process holds."""

import ctypes
import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from tunnel.demo.processes import PATIENCE_SECONDS, Process, ProcessGroup
from tunnel.errors import TunnelError

MEMORY_CAP = 2 << 30  # bytes of data per process; a runaway fails by itself, not the machine

_libc = ctypes.CDLL(None, use_errno=True)


class NamespacesRefused(TunnelError):
    """The kernel or a container's policy does not allow this process to make namespaces."""


class Host:
    """Unless `isolated`, it stands for this machine itself."""

    def __init__(self, group: ProcessGroup, name: str, *, isolated: bool = True) -> None:
        self.name = name
        self.group = group
        self.address = "127.0.0.1"  # its own, until it is plugged in somewhere
        self.folder = group.folder / name
        self.folder.mkdir()
        self.pid = self._make_namespaces() if isolated else None
        if isolated:
            self.ip("link set lo up")

    def _make_namespaces(self) -> int:
        holder = self.group.start(
            f"namespaces of {self.name}",
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec sleep infinity"],
            stdout=subprocess.PIPE,
        )
        assert holder.popen.stdout
        if not holder.popen.stdout.readline():
            raise NamespacesRefused(holder.log().strip())
        return holder.pid

    def command(self, *argv: object, memory: int | None = MEMORY_CAP) -> list[str]:
        """The command line that runs `argv` on this host."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]
        move = [*(enter if self.pid else []), "env", f"--chdir={self.folder}"]
        cap = ["prlimit", f"--data={memory}"] if memory else []
        return [*move, *cap, *map(str, argv)]

    def start(
        self,
        *argv: object,
        name: str = "",
        env: Mapping[str, str] | None = None,
        memory: int | None = MEMORY_CAP,
        stdin: int = subprocess.DEVNULL,
        stdout: int | None = None,
        pass_fds: Sequence[int] = (),
    ) -> Process:
        return self.group.start(
            f"{name or Path(str(argv[0])).name} on {self.name}",
            self.command(*argv, memory=memory),
            env=env,
            stdin=stdin,
            stdout=stdout,
            pass_fds=pass_fds,
        )

    def run(
        self,
        *argv: object,
        env: Mapping[str, str] | None = None,
        input: str = "",
        check: bool = True,
        timeout: float = PATIENCE_SECONDS,
    ) -> "subprocess.CompletedProcess[str]":
        done = self.group.run(self.command(*argv), env or {}, input, timeout)
        if check and done.returncode:
            line = shlex.join(map(str, argv))
            raise TunnelError(f"`{line}` failed on {self.name}: {done.stderr.strip()}")
        return done

    def ip(self, *commands: str) -> None:
        self.run("ip", "-batch", "-", input="\n".join(commands) + "\n")

    def nft(self, rules: str) -> None:
        self.run("nft", "--file", "-", input=rules + "\n")

    def sysctl(self, name: str, value: object) -> None:
        with self.inside():
            Path("/proc/sys", name.replace(".", "/")).write_text(str(value))

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Sockets that this thread makes in the block are the host's, and stay so."""
        if not self.pid:
            yield
            return
        with open("/proc/thread-self/ns/net") as home, open(f"/proc/{self.pid}/ns/net") as there:
            _enter(there.fileno())
            try:
                yield
            finally:
                _enter(home.fileno())


def _enter(namespace: int) -> None:
    if _libc.setns(namespace, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
