import contextlib
import ssl

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.entrances.clients import client_hello, in_records
from tunnel.entrances import limits
from tunnel.entrances.client_hello import HelloParser
from tunnel.entrances.opening import BadOpening, Flaw

HELLO = client_hello("Node-A.example.com")


def parse(data, piece=1 << 20):
    parser = HelloParser()
    while data:
        assert parser.room > 0
        size = min(piece, parser.room)
        if hello := parser.feed(data[:size]):
            return hello
        data = data[size:]
    return None


def flaw_of(data):
    with pytest.raises(BadOpening) as raised:
        parse(data)
    return raised.value.flaw


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_name_is_read_from_a_real_hello(version):
    assert parse(client_hello("a.example.com", version)).server_name == "a.example.com"


@given(record=st.integers(1, 600), piece=st.integers(1, 600))
def test_hello_reads_the_same_however_it_is_split(record, piece):
    data = in_records(HELLO, record)
    hello = parse(data, piece)
    assert (hello.server_name, hello.received) == ("node-a.example.com", data)


def test_bytes_after_the_hello_are_kept():
    assert parse(HELLO + b"early data").received == HELLO + b"early data"


def test_plain_http_is_refused_at_its_first_byte():
    assert flaw_of(b"G") is Flaw.UNSUPPORTED


def test_hello_without_a_name_is_refused():
    assert flaw_of(client_hello(None)) is Flaw.UNSUPPORTED


def test_name_with_a_line_break_is_refused():
    assert flaw_of(HELLO.replace(b"Node-A", b"Node\nA")) is Flaw.MALFORMED


def test_empty_record_is_refused():
    assert flaw_of(b"\x16\x03\x01\x00\x00") is Flaw.MALFORMED


@pytest.mark.parametrize(
    "start",
    [
        b"\x16\x03\x01\xff\xff",
        b"\x16\x03\x01\x00\x04\x01\xff\xff\xff",
        in_records(bytes(5) + b"\x01\x00\x30\x00" + bytes(limits.MAX_CLIENT_HELLO), 1),
    ],
    ids=["record", "message", "many records"],
)
def test_oversized_hello_is_refused_as_soon_as_that_shows(start):
    assert flaw_of(start) is Flaw.OVERSIZED


@given(
    st.lists(st.tuples(st.integers(0, len(HELLO) - 1), st.integers(0, 255)), max_size=8),
    st.binary(),
)
def test_damaged_or_arbitrary_bytes_give_only_declared_errors(changes, noise):
    damaged = bytearray(HELLO)
    for position, byte in changes:
        damaged[position] = byte
    framed = in_records(bytes(5) + b"\x01" + len(noise).to_bytes(3) + noise, 100)
    for data in (bytes(damaged), noise, framed):
        with contextlib.suppress(BadOpening):
            hello = parse(data)
            assert hello is None or (hello.server_name.isprintable() and hello.received == data)
