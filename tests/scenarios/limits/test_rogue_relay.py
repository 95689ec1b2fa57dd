"""What an agent refuses even from its own relay."""

import pytest
from msgspec.structs import replace

from tests.lab.echo import serve_echo
from tests.lab.lab import Lab
from tests.scenarios.limits.mocks import MockRelay, number_for, opening
from tunnel.address import Address
from tunnel.demo.processes import wait_for
from tunnel.protocol.directory import Node, Role, Service
from tunnel.protocol.frames import RESET
from tunnel.protocol.messages import Presence, Sighting
from tunnel.protocol.reasons import Reason

pytestmark = pytest.mark.lab
ETCD, UNEXPOSED = 2379, 2380


@pytest.fixture
def relay():
    with Lab() as lab, MockRelay(lab.unplugged_host("all")) as relay:
        yield relay


def was_dialled(listener):
    listener.setblocking(False)
    try:
        listener.accept()[0].close()
    except BlockingIOError:
        return False
    return True


def test_a_relay_cannot_make_an_agent_dial_what_it_does_not_expose(relay):
    exposed, unexposed = relay.host.listen(ETCD), relay.host.listen(UNEXPOSED)
    agent = relay.admit("a", Role.MEMBER, "--expose", f"web=127.0.0.1:{ETCD}")
    listed = (Service("etcd-peer", 20000, UNEXPOSED), Service("web", 20001, UNEXPOSED))
    relay.declare(Node("other", Role.WORKER))
    relay.declare(replace(relay.nodes["a"], services=listed))
    agent.wait_until(lambda _: agent.node("a")["services"], "the forged services")
    peer = relay.linked("a").peer
    relay.note_resets(peer)
    services = ["etcd-peer", f"127.0.0.1:{UNEXPOSED}", f"x=127.0.0.1:{UNEXPOSED}", str(UNEXPOSED)]
    services += [f"web:{UNEXPOSED}", "unix:/run/any.sock", "WEB", "", "web"]

    for index, service in enumerate(services, 1):
        number = number_for(relay.hub.switch.incarnation, peer.incarnation, index)
        relay.do(peer.send, opening(service, number))

    wait_for(lambda: was_dialled(exposed), "the one exposed service to be dialled")
    wait_for(lambda: relay.resets.count(Reason.NOT_EXPOSED) == len(services) - 1, "the refusals")
    assert not was_dialled(unexposed)


def test_an_agent_checks_a_workers_role_when_the_relay_does_not(relay):
    etcd = relay.host.listen(ETCD)
    apiserver = f"apiserver=127.0.0.1:{serve_echo(relay.host)}"
    agent = relay.admit("a", Role.MEMBER, "--expose", "etcd-client", "--expose", apiserver)
    relay.declare(Node("w", Role.WORKER, "sha256:w"))
    agent.wait_until(lambda _: agent.node("w"), "news of the worker")
    linked, worker, answers = relay.linked("a"), 5, []
    linked.on_frame = lambda _, frame: answers.append(frame)
    relay.do(linked.link.tell, Presence((Sighting("w", worker, reachable=True),)))
    agent.wait_until_online("w")

    for index, service in enumerate(("etcd-client", "apiserver"), 1):
        number = number_for(worker, linked.link.incarnation, index)
        relay.do(linked.link.send, opening(service, number, b"hello", peer=worker))

    wait_for(lambda: any(each.payload == b"hello" for each in answers), "the API server's echo")
    assert [each.note for each in answers if each.kind == RESET] == [Reason.FORBIDDEN]
    assert not was_dialled(etcd)


def test_an_impossible_relay_address_is_neither_dialled_nor_stored(relay):
    agent = relay.admit("a", Role.MEMBER)
    relays = (relay.address, Address("127.0.0.1", 70_000))
    poisoned = replace(relay.hub.switch.directory, version=99, relays=relays)

    relay.do(relay.linked("a").link.tell, poisoned)

    agent.process.wait_for_log("broke the protocol (a malformed Directory")
    assert agent.stop() == 0
    assert all("70000" not in each.read_text() for each in agent.state.glob("*.json"))
