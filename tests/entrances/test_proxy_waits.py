"""A CONNECT whose target does not answer, against a scripted switch."""

import socket
from types import SimpleNamespace

import pytest
import trio

from tests.entrances.clients import read_status
from tunnel.address import Address
from tunnel.entrances import limits, proxy
from tunnel.entrances.names import AddressBook
from tunnel.events import Events
from tunnel.io.loop import Loop
from tunnel.io.own_addresses import OwnHost
from tunnel.io.tasks import Tasks
from tunnel.protocol.directory import Directory, Node, Role, Service

NODES = {"a": Node("a", Role.MEMBER, services=(Service("web", 20000, 80),))}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "CONNECT_TIMEOUT", 0.05)
    monkeypatch.setattr(limits, "MAX_CONNECTS", 2)


def statuses(*rounds):
    """The targets of each round are requested at once. No flow ever gets an answer."""
    events, aborted, answers = Events(), [], []
    loop = Loop(events)
    flow = SimpleNamespace(abort=lambda: aborted.append(1))

    async def request_all():
        async with trio.open_nursery() as nursery:
            switch = SimpleNamespace(ask=lambda *_: flow)
            entrance = proxy.ConnectProxy(loop, Tasks(nursery, events), switch, OwnHost(), None)
            entrance.apply((), AddressBook(Directory(1, NODES), frozenset()))
            for targets in rounds:
                pairs = [socket.socketpair() for _ in targets]
                for target, (client, accepted) in zip(targets, pairs, strict=True):
                    client.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
                    entrance.accept(accepted, Address("unix", 0))
                for client, _ in pairs:
                    with client, trio.fail_after(30):
                        await trio.lowlevel.wait_readable(client)
                        answers.append(read_status(client)[0])

    loop.run(request_all)
    return answers, len(aborted), events


def test_silent_targets_time_out_and_give_back_their_places():
    answers, aborted, _ = statuses(["a:80"] * 3, ["a:80"] * 2)
    assert (answers, aborted) == ([504, 504, 503, 504, 504], 4)


def test_a_fault_in_a_direct_dial_ends_that_request_alone(monkeypatch):
    monkeypatch.setattr(proxy, "resolve", lambda _: {}["a bug"])
    answers, _, events = statuses(["127.0.0.1:9"], ["a:81"])
    assert answers == [504, 403]
    assert events.counts["internal_error", ""] == 1
