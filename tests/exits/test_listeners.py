import sys

from tunnel.address import Address
from tunnel.exits.listeners import explain, find_listeners

PORT = 23791  # other tests' hosts are searched too, and none of them uses it
LISTEN = "import socket, time; s = socket.create_server(({!r}, {}), family={}); time.sleep(60)"


def test_listener_is_found_with_its_owner_and_namespace(lab):
    outer, inner = lab.unplugged_host("outer"), lab.unplugged_host("inner")
    server = inner.start(sys.executable, "-c", LISTEN.format("::1", PORT, 10))
    inner.wait_for_port(PORT)

    outside = find_listeners(PORT, beside=outer.pid, budget=30)
    inside = find_listeners(PORT, beside=inner.pid, budget=30)

    assert [(each.address, each.pid) for each in outside] == [(Address("::1", PORT), server.pid)]
    assert explain("db", outside).endswith(f"another network namespace; use --netns {server.pid}")
    assert explain("db", inside).endswith(f"use --expose db=[::1]:{PORT}")
    assert explain("db", find_listeners(PORT + 1)).startswith("Start it")
