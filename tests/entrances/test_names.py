import pytest

from tunnel.address import Address
from tunnel.entrances.names import AddressBook, native_ports, node_for_server_name
from tunnel.protocol.directory import Directory, Node, Role, Service, Target
from tunnel.protocol.reasons import Refused

RELAYS = (Address("203.0.113.1", 4433), Address("relay.example.com", 4433))


def node(name, *services, **fields):
    return Node(name, Role.MEMBER, services=services, **fields)


def directory(*nodes):
    return Directory(1, {each.name: each for each in nodes}, RELAYS)


def book(*nodes):
    return AddressBook(directory(*nodes), frozenset())


def test_virtual_port_is_known_on_every_relay_and_nowhere_else():
    known = book(node("a", Service("kubelet", 20002, 10250)))
    for relay in RELAYS:
        assert known.virtual(Address(relay.host, 20002)) == Target("a", "kubelet")
        assert known.virtual(Address(relay.host, 20003)) is None
    assert known.virtual(Address("203.0.113.2", 20002)) is None


def test_node_is_known_by_its_name_and_its_addresses():
    a = node("a", node_ips=("10.0.0.1", "fd00::1"), address="203.0.113.9")
    assert [book(a).node(host) for host in ("a", "10.0.0.1", "fd00::1", "203.0.113.9")] == [a] * 4


@pytest.mark.parametrize(
    ("name", "host"),
    [("api", "api.example.com"), ("10.0.0.1", "10.0.0.1"), ("localhost", "localhost")],
)
def test_name_captures_no_other_host(name, host):
    assert book(node(name)).node(host) is None


def test_address_of_two_nodes_leads_to_neither():
    with pytest.raises(Refused, match="a and b both have"):
        book(node("a", node_ips=("10.0.0.1",)), node("b", address="10.0.0.1")).node("10.0.0.1")


def test_built_in_service_answers_on_its_own_port_and_on_the_usual_one():
    moved = node("a", Service("kubelet", 20000, 11250), Service("file", 20001, 0))
    assert native_ports(moved) == {11250: "kubelet", 10250: "kubelet"}


def test_built_in_service_keeps_a_port_that_another_shares():
    shared = node("a", Service("db", 20000, 2379), Service("etcd-client", 20001, 2379))
    assert native_ports(shared) == {2379: "etcd-client"}


@pytest.mark.parametrize(
    ("server_name", "found"),
    [("a", "a"), ("a.eu", "a.eu"), ("a.us.example", "a"), ("b.eu.example", "b.eu")],
)
def test_server_name_is_a_node_or_begins_with_one(server_name, found):
    nodes = directory(node("a"), node("a.eu"), node("b.eu"))
    assert node_for_server_name(nodes, server_name).name == found


@pytest.mark.parametrize(
    ("server_name", "why"),
    [("a.eu.example", "could be a or a.eu"), ("ab", "no node"), ("x.a", "no node")],
)
def test_server_name_of_several_nodes_or_none_is_refused(server_name, why):
    with pytest.raises(Refused, match=why):
        node_for_server_name(directory(node("a"), node("a.eu")), server_name)
