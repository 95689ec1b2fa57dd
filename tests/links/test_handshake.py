"""Who gets a connection, over real QUIC and real TLS."""

import pytest
import trio
from cryptography.hazmat.primitives.serialization import Encoding
from OpenSSL import SSL, crypto

from tunnel.address import Address
from tunnel.events import Events
from tunnel.identity import Identity
from tunnel.links import listener, tls
from tunnel.links.gate import Gate
from tunnel.links.greeting import Caller, Greeting
from tunnel.links.listener import LinkListener
from tunnel.links.loop import Loop
from tunnel.links.network import Network
from tunnel.protocol.handshake import HandshakeError
from tunnel.protocol.messages import Refusal, Welcome, from_frame, to_frame

pytestmark = pytest.mark.parametrize("transport", ["quic", "tls"])


class Door:
    """A listener that welcomes whoever proves a key."""

    def __init__(self, loop, identity):
        self.loop = loop
        self.hellos = []
        self.gate = Gate(loop, Events(), identity, 1, self.on_hello)
        self.listener = LinkListener(loop, Events(), Address("127.0.0.1", 0), self)
        self.address = Address("127.0.0.1", self.listener.port)

    def on_hello(self, connection, hello):
        self.hellos.append(hello)
        self.gate.welcome(connection)

    async def dial(self, transport, on_secured):
        """What the dial fails with, or what `on_secured` passes to its second argument."""
        send, outcomes = trio.open_memory_channel(9)

        def done(outcome):
            if isinstance(outcome, Exception):
                send.send_nowait(outcome)
            else:
                on_secured(outcome, send.send_nowait)

        Network(self.loop).dial(transport, self.address, done)
        with trio.fail_after(30):
            return await outcomes.receive()

    async def greet(self, transport, pin):
        caller = Caller(Identity(), "a", bytes(16), secret=b"the invite's secret")

        def on_secured(connection, finish):
            on_welcome = lambda _, welcome: finish(welcome)  # noqa: E731
            Greeting(self.loop, connection, caller, pin, on_welcome, finish, max_payload=1000)

        return await self.dial(transport, on_secured)


def with_door(identity, story):
    loop = Loop()

    async def main():
        door = Door(loop, identity)
        try:
            return door, await story(door)
        finally:
            door.listener.close()

    return loop.run(main)


def test_the_pinned_key_is_accepted(loopback, transport):
    relay = Identity()
    door, outcome = with_door(relay, lambda door: door.greet(transport, relay.fingerprint))
    assert isinstance(outcome, Welcome)
    assert [hello.name for hello in door.hellos] == ["a"]


def test_another_key_is_refused_before_the_secret_leaves(loopback, transport):
    pin = Identity().fingerprint
    door, outcome = with_door(Identity(), lambda door: door.greet(transport, pin))
    assert isinstance(outcome, HandshakeError)
    assert not door.hellos


def test_a_successor_is_accepted_but_a_retired_key_is_not(loopback, transport):
    old = Identity()
    new = old.successor().successor()
    assert isinstance(with_door(new, lambda d: d.greet(transport, old.fingerprint))[1], Welcome)
    outcome = with_door(old, lambda door: door.greet(transport, new.fingerprint))[1]
    assert isinstance(outcome, HandshakeError)


def test_borrowed_endorsements_do_not_help_another_key(loopback, transport):
    old = Identity()
    thief = Identity(endorsements=old.successor().endorsements)
    outcome = with_door(thief, lambda door: door.greet(transport, old.fingerprint))[1]
    assert isinstance(outcome, HandshakeError)


def test_the_right_certificate_without_its_key_is_refused(loopback, transport, monkeypatch):
    relay, impostor = Identity(), Identity()
    impostor.certificate, impostor.public = relay.certificate, relay.public

    def mismatched_context(_):
        # OpenSSL will not load such a pair, so the certificate is rewritten once it is in.
        context, lib, ffi = tls.server_context(Identity(impostor.private_key)), SSL._lib, SSL._ffi
        own = crypto.X509.from_cryptography(Identity(impostor.private_key).certificate)
        assert lib.SSL_CTX_use_certificate(context._context, own._x509)
        der = relay.certificate.public_bytes(Encoding.DER)
        source = crypto._new_mem_buf(der)
        assert lib.d2i_X509_bio(source, ffi.new("X509 **", own._x509))
        return context

    monkeypatch.setattr(listener, "server_context", mismatched_context)
    door, outcome = with_door(impostor, lambda door: door.greet(transport, relay.fingerprint))
    assert isinstance(outcome, ConnectionError)
    decrypt_error = "0x133"  # TLS's alert for a bad CertificateVerify, as QUIC numbers it
    assert {"quic": decrypt_error, "tls": "bad signature"}[transport] in str(outcome)
    assert not door.hellos


def test_a_replayed_hello_is_refused(loopback, transport):
    relay = Identity()

    async def story(door):
        await door.greet(transport, relay.fingerprint)

        def replay(connection, finish):
            def on_challenge(*_):
                connection.on_frame = lambda _, frame: finish(from_frame(frame))
                connection.send(0, to_frame(door.hellos[0]))

            connection.on_frame = on_challenge

        return await door.dial(transport, replay)

    door, outcome = with_door(relay, story)
    assert outcome == Refusal("the signature is not for this connection")
    assert len(door.hellos) == 1
