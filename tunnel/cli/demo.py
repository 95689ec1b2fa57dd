"""`tunnel demo`: watch a cluster form across NAT on this machine."""

from typing import TYPE_CHECKING

import click

from tunnel.admin.table import milliseconds, table
from tunnel.cli.options import json_option
from tunnel.cli.output import show

if TYPE_CHECKING:
    from tunnel.demo.story import Report


@click.command()
@click.option("--loopback", is_flag=True, help="Build no NAT, even where that is possible.")
@json_option
def command(loopback: bool, as_json: bool) -> None:
    """Run a relay, three agents and etcd on this machine.

    It needs no root, ends by itself and leaves nothing behind.
    """
    from tunnel.demo.story import run_demo
    from tunnel.demo.topology import restart_in_user_namespace

    if not loopback:
        restart_in_user_namespace()
    report = run_demo(lambda line: click.echo(line, err=as_json), loopback=loopback)
    show(as_json, report, _as_text(report))


def _as_text(report: "Report") -> str:
    rows = []
    for node in report.nodes:
        addresses = (node.private_address, node.public_address, node.virtual_address)
        rows.append((node.name, *addresses, node.transport, milliseconds(node.rtt_ms)))
    nodes = table(("node", "private", "public", "virtual address", "link", "round trip"), rows)
    medians = (f"median {request}: {ms} ms" for request, ms in report.outcome.median_ms.items())
    return "\n".join(["", nodes, "", *medians])
