"""The life of a relay or an agent: start, serve, reload on SIGHUP, drain on SIGTERM."""

import gc
import os
import resource
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

import trio
from msgspec import structs

from tunnel.address import Address
from tunnel.admin.messages import GetDirectory, GetStatus, OpenFlow
from tunnel.admin.server import Handlers, bind_admin, serve_admin
from tunnel.admin.state import hold_state
from tunnel.admin.status import Status
from tunnel.config.agent import AgentSettings
from tunnel.config.relay import RelaySettings
from tunnel.daemon import limits, systemd
from tunnel.daemon.logs import LogWriter, abandon_stalled_stderr, logging_to_stderr
from tunnel.errors import TunnelError
from tunnel.events import FOLD_SECONDS, Events
from tunnel.io.listening import Acceptor, bind_tcp
from tunnel.io.loop import Loop
from tunnel.io.switch import Switch
from tunnel.io.tasks import Tasks
from tunnel.protocol.directory import BUILT_IN_PORTS, Directory

S = TypeVar("S", RelaySettings, AgentSettings)
_ALWAYS_RELOADED = frozenset({"log_format", "log_level"})


@dataclass(frozen=True)
class Runtime:
    """What the process lends to the parts that run in it."""

    loop: Loop
    nursery: trio.Nursery
    events: Events
    tasks: Tasks  # start tasks with this: a fault in one of the nursery's own ends the process
    fail: Callable[[TunnelError], None]  # ends the process with this error


class Assembly(Protocol[S]):
    settings: S
    switch: Switch
    handlers: Handlers  # its own admin commands
    reloadable: frozenset[str]  # the settings that `apply` puts in force

    async def apply(self, settings: S) -> None: ...

    def status(self, ready: bool) -> Status: ...

    def not_ready(self) -> str | None: ...

    def stop_accepting(self) -> None: ...


Assemble = Callable[[Runtime, S], AbstractAsyncContextManager[Assembly[S]]]


def run_daemon(load: Callable[[], S], assemble: Assemble[S]) -> None:
    try:
        settings = load()
        os.umask(0o077)
        _raise_descriptor_limit()
        with (
            hold_state(settings.state),
            logging_to_stderr(settings.log_format, settings.log_level) as log,
        ):
            process = _Process(load, log)
            process.loop.run(lambda: process.run(settings, assemble))
    finally:
        abandon_stalled_stderr()
    if process.failure:
        raise process.failure


class _Process(Generic[S]):
    def __init__(self, load: Callable[[], S], log: LogWriter) -> None:
        self._events = Events()
        self.loop = Loop(self._events)
        self.failure: TunnelError | None = None
        self._load: Callable[[], S] = load
        self._log = log
        self._daemon: Assembly[S] | None = None
        self._admin_tried = trio.Event()
        self._reload_asked = trio.Event()
        self._stop_asked = trio.Event()
        self._serving = trio.CancelScope()

    async def run(self, settings: S, assemble: Assemble[S]) -> None:
        with trio.open_signal_receiver(signal.SIGHUP, signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                tasks = Tasks(nursery, self._events)
                tasks.keep_running(self._hear, signals)
                tasks.keep_running(systemd.feed_watchdog)
                tasks.keep_running(self._flush_events)
                if settings.metrics:
                    monitor = partial(self._monitor, tasks, settings.metrics)
                    tasks.keep_running(self._retry, monitor, "metrics_unavailable")
                runtime = Runtime(self.loop, nursery, self._events, tasks, self._fail)
                with self._serving:
                    async with assemble(runtime, settings) as daemon:
                        await self._serve(daemon)
                nursery.cancel_scope.cancel()

    async def _serve(self, daemon: Assembly[S]) -> None:
        self._daemon = daemon
        async with trio.open_nursery() as nursery:
            tasks = Tasks(nursery, self._events)
            tasks.keep_running(self._retry, partial(self._administer, daemon), "admin_unavailable")
            tasks.keep_running(self._reload_when_asked, daemon)
            await self._admin_tried.wait()
            gc.freeze()  # what start-up made lives for ever, so no collection need walk it
            gc.set_threshold(*limits.GC_THRESHOLDS)
            systemd.notify("READY=1")
            await self._stop_asked.wait()
            await self._drain(daemon)
            nursery.cancel_scope.cancel()

    async def _retry(self, serve: Callable[[], Awaitable[None]], event: str) -> None:
        """A socket that only reports on the flows must not keep them from being served."""
        reported = ""
        while True:
            try:
                await serve()
            except TunnelError as error:
                if reported != str(error):
                    self._events.warn(event, f"{error}. It serves without, and keeps trying")
                reported = str(error)
            await trio.sleep(limits.BIND_RETRY_SECONDS)

    async def _administer(self, daemon: Assembly[S]) -> None:
        self._admin_tried.set()  # its waiter runs only after the bind
        with bind_admin(daemon.settings.state) as admin:
            await serve_admin(admin, self._handlers(daemon), self._events)

    async def _hear(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGHUP:
                self._reload_asked.set()
            elif self._daemon and not self._stop_asked.is_set():
                self._stop_asked.set()
            else:
                self._serving.cancel()

    async def _flush_events(self) -> None:
        while True:
            try:
                await trio.sleep(FOLD_SECONDS)
            finally:
                self._events.flush()

    def _fail(self, error: TunnelError) -> None:
        self.failure = self.failure or error
        self._serving.cancel()

    async def _drain(self, daemon: Assembly[S]) -> None:
        switch = daemon.switch
        systemd.notify("STOPPING=1")
        self._events.info("draining", "taking no new flows", flows=switch.flow_count)
        daemon.stop_accepting()
        switch.refuse_new_flows()
        began = trio.current_time()
        with trio.move_on_after(limits.DRAIN_SECONDS):
            while True:
                await trio.sleep(limits.DRAIN_POLL_SECONDS)
                late = trio.current_time() - began > limits.BUILT_IN_DRAIN_SECONDS
                if all(late and each in BUILT_IN_PORTS for each in switch.open_services()):
                    break
        self._events.info("stopped", "stopping", flows_reset=switch.flow_count)
        switch.reset_flows()
        await trio.sleep(limits.FAREWELL_SECONDS)

    async def _reload_when_asked(self, daemon: Assembly[S]) -> None:
        while True:
            await self._reload_asked.wait()
            self._reload_asked = trio.Event()
            if self._stop_asked.is_set():
                return
            systemd.notify_reloading()
            try:
                await self._reload(daemon)
            except Exception as error:
                if not isinstance(error, TunnelError):
                    self._events.fault(error)
                self._events.warn("reload_failed", f"{error}; the running config stays in force")
            systemd.notify("READY=1")

    async def _reload(self, daemon: Assembly[S]) -> None:
        old = daemon.settings
        new = await trio.to_thread.run_sync(self._load, abandon_on_cancel=True)
        kept = {
            name: value
            for name, value in structs.asdict(old).items()
            if name not in daemon.reloadable | _ALWAYS_RELOADED and value != getattr(new, name)
        }
        settings = structs.replace(new, **kept)
        try:
            await daemon.apply(settings)
        except Exception:
            await daemon.apply(old)
            raise
        self._log.configure(settings.log_format, settings.log_level)
        # Taking a used token out of the file changes nothing.
        if waiting := [name for name in kept if name != "join" or getattr(new, name)]:
            keys = ", ".join(name.replace("_", "-") for name in waiting)
            self._events.warn("restart_needed", f"restart the process to change: {keys}")
        self._events.info("reloaded", "reloaded the config")

    def _handlers(self, daemon: Assembly[S]) -> Handlers:
        async def status(_: GetStatus) -> Status:
            return daemon.status(self._not_ready() is None)

        async def directory(_: GetDirectory) -> Directory:
            return daemon.switch.directory

        async def open_flow(request: OpenFlow) -> object:
            return await daemon.switch.connect(request.target, "admin")

        return {GetStatus: status, GetDirectory: directory, OpenFlow: open_flow, **daemon.handlers}

    def _not_ready(self) -> str | None:
        if self._daemon is None:
            return "starting"
        return "draining" if self._stop_asked.is_set() else self._daemon.not_ready()

    async def _monitor(self, tasks: Tasks, address: Address) -> None:
        # Imported here: a process without --metrics should not pay for prometheus_client.
        from tunnel.daemon.metrics import Snapshot
        from tunnel.daemon.monitoring import Monitoring

        def snapshot() -> Snapshot | None:
            if self._daemon is None:
                return None
            status = self._daemon.status(self._not_ready() is None)
            return Snapshot(status, dict(self._events.counts), self._log.dropped)

        monitoring = Monitoring(tasks, self._events, snapshot, self._not_ready)
        listener = bind_tcp(address)
        spare = limits.HTTP_SPARE
        with closing(Acceptor(self.loop, self._events, listener, monitoring.accept, spare=spare)):
            await trio.sleep_forever()


def _raise_descriptor_limit() -> None:
    """Each flow and each virtual port takes a descriptor, and the usual soft limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, min(hard, limits.MAX_DESCRIPTORS))
    with suppress(OSError, ValueError):  # a sandbox may forbid it
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
