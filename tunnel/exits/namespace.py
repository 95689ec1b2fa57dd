"""Where an exit's sockets come from: the agent's own network namespace, or another one."""

import errno
import os
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import msgspec
import trio

from tunnel.errors import TunnelError
from tunnel.exits import limits, namespace_child
from tunnel.io.connect import os_error
from tunnel.io.listening import is_reserved, keep_reserve
from tunnel.io.own_addresses import own_addresses

_LONGEST_REPLY = 1 << 18
_LONGEST_PID_FILE = 32


class Kind(msgspec.Struct, frozen=True):
    """The arguments of `socket.socket`."""

    family: int
    type: int = socket.SOCK_STREAM
    protocol: int = 0


class NamespaceError(TunnelError):
    """The namespace is missing, or may not be entered."""


class Namespace:
    """The process's own network namespace."""

    def __init__(self) -> None:
        self._addresses: frozenset[str] = frozenset()
        self._listed_at = float("-inf")

    @property
    def pid(self) -> int:
        """A process inside it."""
        return os.getpid()

    def socket_at_hand(self, kind: Kind) -> socket.socket | None:
        """A new non-blocking socket, if one can be had without waiting."""
        sock = socket.socket(kind.family, kind.type | socket.SOCK_NONBLOCK, kind.protocol)
        keep_reserve(sock)
        return sock

    async def new_socket(self, kind: Kind) -> socket.socket:
        while (sock := self.socket_at_hand(kind)) is None:
            await self.restock(kind)
        return sock

    async def addresses(self) -> frozenset[str]:
        if time.monotonic() - self._listed_at > limits.OWN_ADDRESSES_LIFE:
            self._addresses = frozenset(await self._list_addresses())
            self._listed_at = time.monotonic()
        return self._addresses

    def close(self) -> None:
        pass

    async def restock(self, kind: Kind) -> None:
        """Wait until a socket of that kind is at hand."""

    async def _list_addresses(self) -> list[str]:
        return own_addresses()


class _ChildReply(msgspec.Struct):
    errno: int = 0
    addresses: list[str] = []


class _Child:
    """A child process inside one namespace, and the sockets that it has made in advance."""

    def __init__(self, path: str) -> None:
        self.stock: defaultdict[Kind, list[socket.socket]] = defaultdict(list)
        self._unanswered: tuple[int, Kind] | None = None
        with open(path, "rb", buffering=0) as network:
            self.identity = os.fstat(network.fileno())
            self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-Pm", namespace_child.__name__, str(network.fileno())],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # this very copy
                    stdin=theirs.fileno(),
                    stderr=subprocess.DEVNULL,
                    pass_fds=[network.fileno()],
                )
        self.channel.setblocking(False)

    async def ask(self, count: int, kind: Kind) -> _ChildReply:
        """Stock `count` sockets. Asked for none, the child lists the namespace's addresses."""
        if self._unanswered:  # its asker was cancelled
            await self._receive(*self._unanswered)
        self.channel.send(msgspec.json.encode([count, *msgspec.structs.astuple(kind)]))
        self._unanswered = count, kind
        return await self._receive(count, kind)

    async def _receive(self, count: int, kind: Kind) -> _ChildReply:
        await trio.lowlevel.wait_readable(self.channel)
        text, descriptors, _, _ = socket.recv_fds(
            self.channel, _LONGEST_REPLY, limits.SOCKETS_PER_REQUEST
        )
        if not text:
            raise ConnectionResetError(errno.ECONNRESET, "the process inside it ended")
        self._unanswered = None
        for descriptor in descriptors:
            sock = socket.socket(fileno=descriptor)
            sock.setblocking(False)
            if is_reserved(sock):
                sock.close()
            else:
                self.stock[kind].append(sock)
        reply = msgspec.json.decode(text, type=_ChildReply)
        if count and not self.stock[kind] and not reply.errno:
            return _ChildReply(errno.EMFILE)  # none fitted below the reserve
        return reply

    def end(self) -> None:
        trio.lowlevel.notify_closing(self.channel)
        for sock in [self.channel, *(sock for stock in self.stock.values() for sock in stock)]:
            sock.close()
        self.stock.clear()
        self.process.kill()
        self.process.wait()


class OtherNamespace(Namespace):
    """The namespace that `--netns` names: by a process id, a namespace file or a pid file.

    The name is followed again for every socket, so a namespace that is made anew is found.
    """

    def __init__(self, name: str, nursery: trio.Nursery) -> None:
        super().__init__()
        self._name = name
        self._nursery = nursery
        self._child: _Child | None = None
        self._turn = trio.Lock()
        self._failure = ""
        self._retry_at = 0.0
        self._closed = False

    @property
    def pid(self) -> int:
        return self._child.process.pid if self._child else 0

    def socket_at_hand(self, kind: Kind) -> socket.socket | None:
        child = self._current_child()
        return child.stock[kind].pop() if child and child.stock[kind] else None

    def close(self) -> None:
        self._closed = True
        self._leave()

    async def restock(self, kind: Kind) -> None:
        async with self._turn:
            child = self._current_child()
            if not (child and child.stock[kind]):
                await self._ask(limits.SOCKETS_PER_REQUEST, kind)

    async def _list_addresses(self) -> list[str]:
        async with self._turn:
            return (await self._ask(0, Kind(socket.AF_INET))).addresses

    async def _ask(self, count: int, kind: Kind) -> _ChildReply:
        if self._closed:
            raise NamespaceError("--netns changed during the dial")
        if time.monotonic() < self._retry_at:
            raise NamespaceError(self._failure)
        try:
            reply = await (self._current_child() or self._enter()).ask(count, kind)
            if reply.errno in (errno.EPERM, errno.EINVAL):
                raise os_error(reply.errno)
        except trio.ClosedResourceError:
            raise NamespaceError(f"network namespace {self._name} went away") from None
        except OSError as error:
            if self._child:
                self._retry_at = time.monotonic() + limits.ENTER_PAUSE
            self._leave()
            self._failure = _explain(self._name, error)
            raise NamespaceError(self._failure) from error
        if reply.errno:
            raise os_error(reply.errno)
        return reply

    def _enter(self) -> _Child:
        self._child = _Child(_path(self._name))
        self._listed_at = float("-inf")
        self._nursery.start_soon(self._leave_when_deleted, self._child)
        return self._child

    def _current_child(self) -> _Child | None:
        if self._child:
            try:
                same = os.path.samestat(os.stat(_path(self._name)), self._child.identity)
            except OSError:
                same = False
            if not same or self._child.process.poll() is not None:
                self._leave()
        return self._child

    async def _leave_when_deleted(self, child: _Child) -> None:
        try:
            while self._current_child() is child:  # noqa: ASYNC110 - the kernel has no such event
                await trio.sleep(limits.NAMESPACE_POLL)
        finally:
            if self._child is child:
                self._leave()

    def _leave(self) -> None:
        if self._child:
            self._child.end()
            self._child = None
            self._listed_at = float("-inf")


def enter_namespace(name: str) -> None:
    """Move this process, which must have one thread, into the namespace that `--netns` names."""
    try:
        with open(_path(name), "rb", buffering=0) as network:
            namespace_child.join(network.fileno())
    except OSError as error:
        raise NamespaceError(_explain(name, error)) from error


def _path(name: str) -> str:
    pid = name
    if not pid.isdecimal() and 0 < os.stat(pid).st_size <= _LONGEST_PID_FILE:
        pid = Path(pid).read_text(errors="replace").strip()
    return f"/proc/{pid}/ns/net" if pid.isdecimal() else name


def _explain(name: str, error: OSError) -> str:
    advice = (
        "run the agent as the user who made it, or with CAP_SYS_ADMIN"
        if isinstance(error, PermissionError)
        else "--netns takes a running process's id, a pid file, or a file like /run/netns/NAME"
    )
    return f"cannot enter network namespace {name} ({error.strerror}); {advice}"
