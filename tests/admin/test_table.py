import time

import pytest
from msgspec.structs import replace

from tunnel.admin.status import NodeStatus, RelayStatus, ServiceStatus, Status
from tunnel.admin.table import render
from tunnel.events import Problem
from tunnel.protocol.directory import Role

NODE = NodeStatus(name="b", role=Role.MEMBER, joined=True, online=True, bytes_sent=1000)
STATUS = Status(
    role="agent",
    name="a",
    version="1",
    pid=1,
    key="",
    uptime_s=10,
    ready=True,
    flows=0,
    directory_version=1,
    nodes=(NODE,),
)


def test_text_from_the_wire_is_neither_markup_nor_escapes_nor_new_lines():
    text = "[red]x[/red] [/] :smile: \x1b[2J\x9b\u202e\r\nforged"
    problem = Problem(time.time(), "flow_refused", text, {})
    node = replace(NODE, name=text, last_error=problem, services={"s": ServiceStatus(text)})
    relays = (RelayStatus(text, False, error=text),)
    table = render(replace(STATUS, name=text, nodes=(node,), relays=relays))
    assert table.count(r"[red]x[/red] [/] :smile: \x1b[2J\x9b\u202e\r\nforged") == 8
    assert table.replace("\n", "").isprintable()


def test_long_advice_is_not_cut_or_wrapped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    advice = "refused; " * 40 + "use --allow 192.0.2.1"
    problem = Problem(time.time(), "refused", advice, {})
    assert advice in render(replace(STATUS, problems=(problem,)))


def test_rates_are_the_bytes_between_two_statuses_over_the_time_between():
    later = replace(STATUS, uptime_s=12, nodes=(replace(NODE, bytes_sent=5_001_000),))
    assert "2.5 MB/s" in render(later, STATUS)


@pytest.mark.parametrize(
    ("count", "shown"),
    [(1, "1 byte"), (999, "999 bytes"), (1000, "1.0 kB"), (12_345 * 10**9, "12.3 TB")],
)
def test_bytes_are_shown_in_decimal_units(count, shown):
    assert f" {shown} " in render(replace(STATUS, nodes=(replace(NODE, bytes_sent=count),)))


def test_a_lossy_path_and_a_dead_service_show():
    services = {"etcd-peer": ServiceStatus("192.0.2.1:20000", state="down")}
    node = replace(NODE, rtt_ms=0.7, jitter_ms=3.0, loss=0.2, services=services)
    relay = RelayStatus("192.0.2.1:4433", True, rtt_ms=9.0, jitter_ms=1.0, loss=0.0)
    words = " ".join(render(replace(STATUS, nodes=(node,), relays=(relay,))).split())
    for shown in ("0.7 ms 3.0 ms 20.0%", "9.0 ms 1.0 ms 0.0%", "192.0.2.1:20000 down"):
        assert shown in words


def test_no_rate_is_shown_across_a_restart():
    assert "/s" not in render(replace(STATUS, pid=2, uptime_s=12), STATUS)


def test_invited_offline_and_revoked_nodes_are_told_apart():
    nodes = (
        NodeStatus(name="x", role=Role.WORKER),
        NodeStatus(name="y", role=Role.WORKER, joined=True),
        NodeStatus(name="z", role=Role.WORKER, joined=True, revoked=True),
    )
    rows = render(replace(STATUS, nodes=nodes)).splitlines()[-3:]
    assert [row.split()[2] for row in rows] == ["invited", "offline", "revoked"]
