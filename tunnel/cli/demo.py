"""`tunnel demo`: watch a cluster form across NAT on this machine."""

import click

from tunnel.cli.options import json_option
from tunnel.cli.output import show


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
    show(as_json, report, report.text())
