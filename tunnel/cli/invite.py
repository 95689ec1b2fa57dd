"""`tunnel invite`."""

import json
from pathlib import Path

import click

from tunnel.admin.registry_commands import Invitation, InviteNode, ask_relay
from tunnel.cli.node import (
    address_option,
    describe,
    name_argument,
    node_ip_option,
    role_option,
    traits_of,
)
from tunnel.cli.options import Parsed, json_option, state_option
from tunnel.config.values import parse_duration
from tunnel.protocol.directory import Role


@click.command()
@name_argument
@role_option(required=True)
@click.option(
    "--expires",
    type=Parsed(parse_duration, "DURATION"),
    default="24h",
    show_default=True,
    help="How long the token waits for its one use.",
)
@node_ip_option
@address_option
@state_option
@json_option
def command(
    name: str,
    role: Role,
    expires: float,
    node_ips: tuple[str, ...],
    address: str | None,
    state: Path | None,
    as_json: bool,
) -> None:
    """Print a one-time token for a node to join with.

    A name that was invited before keeps its addresses, and its earlier token stops working.
    """
    request = InviteNode(name, traits_of(role, node_ips, address), expires)
    invitation = ask_relay(state, request, Invitation)
    shown = describe(invitation.report)
    if as_json:
        click.echo(json.dumps({"token": invitation.token} | shown, indent=2))
        return
    click.echo(invitation.token)
    click.echo(f"On {name}, before {shown['invite_expires']}: tunnel agent --join TOKEN", err=True)
    if shown["key"]:
        click.echo(
            f"The machine that is {name} now stays so until this token is used. "
            f"If it was lost or stolen, run `tunnel revoke {name}` and invite again.",
            err=True,
        )
