"""The demo's certificate authority, which the tests share."""

from tunnel.demo.pki import Authority

__all__ = ["Authority"]
