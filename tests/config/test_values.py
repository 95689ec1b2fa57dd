"""What the parsers make of the ways that people write a value."""

import pytest

from tunnel.address import Address, UnixAddress
from tunnel.config import endpoints, values
from tunnel.errors import UsageError
from tunnel.protocol.directory import Role, Target

DIGEST = "ab" * 32


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (values.parse_name, " Node-1.Example.COM ", "node-1.example.com"),
        (values.parse_role, "Member", Role.MEMBER),
        (values.parse_target, "CP-1 / apiserver", Target("cp-1", "apiserver")),
        (values.parse_duration, "500ms", 0.5),
        (values.parse_duration, "1h 30M", 5400),
        (values.parse_duration, "2.5", 2.5),
        (values.parse_duration, "7d", 604800),
        (values.parse_fingerprint, f"SHA256:{DIGEST.upper()}", f"sha256:{DIGEST}"),
        (values.parse_switch, "Off", False),
        (endpoints.parse_ip, "2001:DB8:0::1", "2001:db8::1"),
        (endpoints.parse_port_range, "100 - 102", range(100, 103)),
        (endpoints.parse_listener, ":9100", Address("::", 9100)),
        (endpoints.parse_link_address, "10.0.0.1", Address("10.0.0.1", 4433)),
        (endpoints.parse_relay, "2001:db8::1", Address("2001:db8::1", 4433)),
        (endpoints.parse_relay, "[2001:db8::1]:443", Address("2001:db8::1", 443)),
        (endpoints.parse_public, "Relay.Example.com.", "relay.example.com"),
        (endpoints.parse_proxy, "unix:///run/p.sock", UnixAddress("/run/p.sock")),
        (endpoints.parse_proxy, "[::1]:3128", Address("::1", 3128)),
        (endpoints.parse_store_url, "HTTPS://Store:2379/", "https://store:2379"),
        (endpoints.parse_store_url, "http://[::1]:2379", "http://[::1]:2379"),
    ],
)
def test_a_spelling_gives_its_value(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "says"),
    [
        (values.parse_name, "a_b", "not a name"),
        (values.parse_name, "a..b", "not a name"),
        (values.parse_name, "a\nb", "not a name"),
        (values.parse_name, "\N{KELVIN SIGN}", "not a name"),
        (values.parse_name, "a" * 254, "253"),
        (values.parse_role, "membr", "did you mean member?"),
        (values.parse_duration, "0s", "more than zero"),
        (values.parse_duration, "-1s", "not a duration"),
        (values.parse_duration, "1:30", "not a duration"),
        (values.parse_duration, "9999d", "ten years"),
        (values.parse_fingerprint, DIGEST[1:], "64 hex digits"),
        (endpoints.parse_ip, "0.0.0.0", "one host"),
        (endpoints.parse_ip, "010.0.0.1", "not an IP address"),
        (endpoints.parse_port_range, "30-20", "backwards"),
        (endpoints.parse_link_address, "4433", "write :4433"),
        (endpoints.parse_public, "0.0.0.0", "nobody can dial"),
        (endpoints.parse_public, "https://relay.example.com", "not a URL"),
        (endpoints.parse_proxy, "0.0.0.0:3128", "other hosts could use"),
        (endpoints.parse_proxy, "gateway:3128", "other hosts could use"),
        (endpoints.parse_source, "10.0.0.5/8", "10.0.0.0/8 for the network"),
        (endpoints.parse_store_url, "store:2379", "https://HOST:PORT"),
        (endpoints.parse_store_url, "http://10.0.0.1:2379", "only for loopback"),
        (endpoints.parse_store_url, "HTTP://127.0.0.1.example:2379", "only for loopback"),
    ],
)
def test_a_wrong_value_is_refused_with_its_cause(parse, text, says):
    with pytest.raises(UsageError) as refusal:
        parse(text)
    assert says in str(refusal.value)
