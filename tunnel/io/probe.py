"""Lets a task run the core's handshake with a relay, or ask it one thing."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from tunnel.address import ALL_ADDRESSES, Address
from tunnel.errors import TunnelError, describe
from tunnel.identity import Identity
from tunnel.io.driver import Driver
from tunnel.io.listener import LinkListener
from tunnel.io.network import Network
from tunnel.limits import HANDSHAKE_TIMEOUT, REPLY_TIMEOUT
from tunnel.link.connection import DirectPort
from tunnel.link.probe import Credentials, ProbeCore, Probed, ProbeResult
from tunnel.protocol.messages import Transport


async def probe(
    network: Network,
    transport: Transport,
    address: Address,
    credentials: Credentials,
    patience: float = HANDSHAKE_TIMEOUT,
    *,
    port: DirectPort | None = None,
    request: bytes = b"",
) -> ProbeResult:
    loop = network.loop
    core = ProbeCore(loop.events, loop.rng, credentials)
    driver = Driver(loop, core)
    network.serve(driver)
    send, answers = trio.open_memory_channel[Probed](1)
    driver.handle(Probed, send.send_nowait)
    began = trio.current_time()
    connection = core.caller.dial(
        transport, address, credentials.pin, loop.now, patience, port=port, request=request
    )
    connection.small_segments = True  # they get through any path, and a probe sends little
    try:
        outcome = (await answers.receive()).outcome
    finally:
        core.outbox.close(connection)
        driver.stop()
    seconds = trio.current_time() - began
    if isinstance(outcome, TimeoutError):
        return ProbeResult(TimeoutError(f"no answer in {patience:g} s"))
    if isinstance(outcome, Exception):
        return ProbeResult(outcome, connection.remote, seconds=seconds)
    observed = outcome.observed if outcome.incarnation else None
    return ProbeResult(None, connection.remote, observed, outcome.reply, seconds)


async def request(
    network: Network, address: Address, pin: str, identity: Identity, body: bytes
) -> bytes:
    """The relay's reply to `body`. Raises TunnelError; TurnedAway if it refuses."""
    credentials = Credentials(pin, identity=identity)
    result = await probe(network, "tls", address, credentials, REPLY_TIMEOUT, request=body)
    if isinstance(result.error, TunnelError):
        raise result.error
    if error := result.error:
        cause = describe(error) if isinstance(error, OSError) else error
        raise TunnelError(f"cannot reach the relay at {address} ({cause})") from error
    return result.reply


@contextmanager
def one_port(network: Network) -> Iterator[DirectPort]:
    """A UDP port that several probes can leave from."""
    loop, port = network.loop, DirectPort(0)
    driver = Driver(loop, ProbeCore(loop.events, loop.rng, Credentials(None)))
    listener = LinkListener(loop, driver, Address(ALL_ADDRESSES, 0), port, with_tcp=False)
    network.ports[port], port.number = listener, listener.quic.udp.port
    try:
        yield port
    finally:
        driver.stop()
        network.ports.pop(port).close()
