"""Who is at the other end: the checks that open every QUIC or TLS connection.

TLS has proved that the listener holds the key in its certificate. The dialler compares that key
with its pin, then signs the listener's fresh nonce together with that key. So a Hello is good for
one connection only, and no listener can pass it on to another.
"""

import hashlib

import msgspec

from tunnel.errors import TunnelError
from tunnel.identity import Identity, fingerprint, is_signed, matches_pin
from tunnel.protocol.messages import Challenge, Hello

VERSIONS = (1,)


class HandshakeError(TunnelError):
    """The other end is not who it should be, or speaks no version that we do."""


def incarnation_of(key: bytes, seed: bytes) -> int:
    """Names one run of a process. It follows from the key, so no node can claim another's."""
    return int.from_bytes(hashlib.sha256(key + seed).digest()[:8]) or 1


def answer_challenge(
    challenge: Challenge, listener_key: bytes, pin: str, identity: Identity, hello: Hello
) -> Hello:
    """`hello`, signed for this connection. Nothing leaves for a listener that fails the pin."""
    if not matches_pin(listener_key, pin, challenge.endorsements):
        raise HandshakeError(
            f"it has another key ({fingerprint(listener_key)[:23]}…) than the pinned one "
            f"({pin[:23]}…); check the address, or, if the relay was set up anew, "
            "join with a new token"
        )
    shared = set(VERSIONS) & set(challenge.versions)
    if not shared:
        raise HandshakeError(
            f"it speaks protocol versions {challenge.versions[:8]} and this process {VERSIONS}; "
            "upgrade the older one"
        )
    hello = msgspec.structs.replace(hello, version=max(shared))
    signature = identity.sign(_statement(challenge, listener_key, hello))
    return msgspec.structs.replace(hello, signature=signature)


def check_hello(challenge: Challenge, listener_key: bytes, hello: Hello) -> None:
    if hello.version not in VERSIONS:
        raise HandshakeError(f"protocol version {hello.version} was not offered")
    if not is_signed(hello.key, hello.signature, _statement(challenge, listener_key, hello)):
        raise HandshakeError("the signature is not for this connection")


def _statement(challenge: Challenge, listener_key: bytes, hello: Hello) -> bytes:
    return msgspec.msgpack.encode(
        ("tunnel hello", challenge.nonce, listener_key, hello.version, hello.name, hello.seed)
    )
