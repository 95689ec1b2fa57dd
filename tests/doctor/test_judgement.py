"""How measurements become findings, and findings become text."""

import pytest
from msgspec.structs import replace

from tests.advertise.test_etcd import ON_RELAY
from tunnel.address import Address
from tunnel.admin.status import NodeStatus, RelayDetails, ServiceStatus, StoreStatus
from tunnel.bench.report import DEFAULT_TIMEOUTS, EtcdTimeouts
from tunnel.doctor.certificates import covers
from tunnel.doctor.context import RunningProcess
from tunnel.doctor.etcd_flags import file_values, given_values, interpret
from tunnel.doctor.finding import Check
from tunnel.doctor.nat import describe_nat
from tunnel.doctor.relay_services import RelayServiceChecks
from tunnel.doctor.text import render
from tunnel.doctor.timing import check_timeouts
from tunnel.protocol.directory import Directory, Role


@pytest.mark.parametrize(
    ("times", "actual", "grade"),
    [
        ([20] * 10, DEFAULT_TIMEOUTS, "ok"),
        ([1] * 10, EtcdTimeouts(50, 500), "ok"),
        ([80] * 10, EtcdTimeouts(50, 500), "fail"),
        ([20] * 9 + [900], DEFAULT_TIMEOUTS, "warn"),
        ([20] + [400] * 9, DEFAULT_TIMEOUTS, "warn"),
        ([200] * 3, DEFAULT_TIMEOUTS, "fail"),
        ([200] * 3, None, "warn"),
        ([200] * 3, EtcdTimeouts(200, 2000), "ok"),
    ],
)
def test_only_a_steady_round_trip_against_known_timeouts_fails(times, actual, grade):
    assert check_timeouts("to b", times, actual).grade == grade


def test_only_two_observers_can_show_a_symmetric_nat():
    one, other = Address("198.51.100.7", 2001), Address("198.51.100.7", 2002)
    own = ["192.168.1.10"]
    assert "symmetric" not in describe_nat(40000, own, {"r1": one}).message
    assert "the same for 2" in describe_nat(40000, own, {"r1": one, "r2": one}).message
    assert "symmetric" in describe_nat(40000, own, {"r1": one, "r2": other}).message


def test_etcds_flags_are_read_in_each_of_their_spellings():
    arguments = ["--experimental-peer-skip-client-san-verification", "-election-timeout", "2500"]
    arguments += ["--initial-advertise-peer-urls=https://[2001:db8::1]:20000,https://R.example:1"]
    flags = interpret(given_values(arguments, {"ETCD_HEARTBEAT_INTERVAL": "250"}))
    assert flags.timeouts == EtcdTimeouts(250, 2500)
    assert flags.advertised["etcd-peer"] == (Address("2001:db8::1", 20000), Address("r.example", 1))
    assert not flags.checks_source


@pytest.mark.parametrize(
    ("config", "checks_source", "dials_with_own"),
    [
        ("peer-transport-security:\n  skip-client-san-verification: true", False, True),
        ("\ufeffPeer-Transport-Security:\r\n  Skip-Client-SAN-Verification: yes \r\n", False, True),
        ("peer-transport-security: {cert-file: a.crt, client-cert-file: b.crt}", True, False),
        ("peer-transport-security: {cert-file: a.crt, client-cert-file: a.crt}", True, True),
        ("peer-transport-security: {cert-file: a.crt, client-cert-file: ''}", True, True),
        ("peer-transport-security:\nclient-transport-security: {client-cert-file: b}", True, True),
        ("peer-client-cert-file: b\npeer-skip-client-san-verification: true", True, True),
    ],
)
def test_a_config_file_has_the_peer_flags_in_a_section(config, checks_source, dials_with_own):
    flags = interpret(file_values(config.encode()))
    assert flags.checks_source == checks_source
    assert flags.dials_with_own_certificate == dials_with_own


def test_a_wildcard_covers_one_label_and_no_ip_address():
    assert covers(["*.example.org"], "relay.example.org")
    assert not covers(["*.example.org"], "a.relay.example.org")
    assert not covers(["*.0.113.1"], "203.0.113.1")


def test_text_from_the_wire_cannot_forge_a_line_or_act_on_the_terminal():
    text = render([Check("link", "a\nok").fail("gone\x1b[2J\nok    link", "retry\r\u202e")])
    assert len(text.splitlines()) == 4
    assert r"gone\x1b[2J\nok" in text and r"retry\r\u202e" in text


async def test_a_node_that_is_released_while_doctor_starts_is_left_out(tmp_path):
    node = NodeStatus(name="a", role=Role.MEMBER, online=True, services={"web": ServiceStatus("")})
    details = RelayDetails(public="192.0.2.1:4433", listen="[::]:4433", store=StoreStatus(True))
    running = RunningProcess(tmp_path, replace(ON_RELAY, nodes=(node,)), Directory())
    assert await RelayServiceChecks(running, details).run() == []
