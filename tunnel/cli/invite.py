"""`tunnel invite`."""

from pathlib import Path
from typing import get_args

import click

from tunnel.admin.registry_commands import (
    Invitation,
    InviteNode,
    IssuedToken,
    IssueToken,
    ask_relay,
)
from tunnel.cli.node import address_option, describe, node_ip_option, traits_of
from tunnel.cli.options import Parsed, json_option, state_option
from tunnel.cli.output import show
from tunnel.cli.tokens import describe_token
from tunnel.config.values import one_of, parse_count, parse_duration, parse_name
from tunnel.errors import UsageError
from tunnel.protocol.directory import Role
from tunnel.registry.limits import RELAY_TOKEN_SECONDS
from tunnel.registry.records import TokenRole
from tunnel.registry.reusable import TokenTerms

_DAY = 86400.0
_ROLES = get_args(TokenRole)
_AGENT_FLAGS = {
    "member": "--mesh for etcd, or --network --cni for Kubernetes",
    "worker": "--network --cni for the cluster network",
    "client": "--mesh for etcd",
}


@click.command()
@click.argument("name", type=Parsed(parse_name, "NAME"), required=False)
@click.option(
    "--role",
    type=Parsed(one_of(*_ROLES)),
    metavar="|".join(_ROLES),
    required=True,
    help="A member may reach every service, a client etcd-client and apiserver, and a worker "
    "apiserver. A relay follows this one.",
)
@click.option(
    "--expires",
    type=Parsed(parse_duration, "DURATION"),
    help="How long the token can be used.  [default: 24h; for a relay 1h, and no more]",
)
@click.option(
    "--reusable", is_flag=True, help="For many machines, each under its host name. Give no NAME."
)
@click.option(
    "--uses", type=Parsed(parse_count, "N"), help="How many machines a reusable token admits."
)
@click.option(
    "--ephemeral",
    type=Parsed(parse_duration, "[DURATION]"),
    is_flag=False,
    flag_value="30m",
    help="Release each node of a reusable token after it is offline for this long, or for 30m.",
)
@node_ip_option
@address_option
@state_option
@json_option
def command(
    name: str | None,
    role: TokenRole,
    expires: float | None,
    reusable: bool,
    uses: int | None,
    ephemeral: float | None,
    node_ips: tuple[str, ...],
    address: str | None,
    state: Path | None,
    as_json: bool,
) -> None:
    """Print a token for a node to join with.

    A name that was invited before keeps its addresses, and its earlier token stops working.
    """
    lifetime = expires or (RELAY_TOKEN_SECONDS if role == "relay" else _DAY)
    if role == "relay":
        if not name or reusable or uses or ephemeral or node_ips or address:
            raise UsageError("a relay's token works once; give its NAME, and no option of a node")
        if lifetime > RELAY_TOKEN_SECONDS:
            raise UsageError("a relay's token yields the relays' key, so --expires is at most 1h")
        _issue(TokenTerms(role, lifetime, 1, name=name), state, as_json)
    elif reusable:
        if name or node_ips or address:
            raise UsageError("a reusable token is for many nodes; drop NAME, --node-ip, --address")
        _issue(TokenTerms(role, lifetime, uses, ephemeral or 0.0), state, as_json)
    elif not name:
        raise UsageError("give the node's NAME, or --reusable for a token that many can use")
    elif uses or ephemeral:
        raise UsageError("--uses and --ephemeral need --reusable, in place of NAME")
    else:
        request = InviteNode(name, traits_of(Role(role), node_ips, address), lifetime)
        invitation = ask_relay(state, request, Invitation)
        shown = describe(invitation.report)
        advice = f"On {name}, before {shown['invite_expires']}: {_how_to_join(role)}"
        if shown["key"]:
            advice += (
                f"\nThe machine that is {name} now stays so until this token is used. "
                f"If it was lost or stolen, run `tunnel revoke {name}` and invite again."
            )
        show(as_json, {"token": invitation.token} | shown, invitation.token, advice)


def _issue(terms: TokenTerms, state: Path | None, as_json: bool) -> None:
    issued = ask_relay(state, IssueToken(terms), IssuedToken)
    shown, where = describe_token(issued.report), terms.name or "each machine"
    advice = f"On {where}, before {shown['expires']}: {_how_to_join(terms.role)}"
    show(as_json, {"token": issued.token} | shown, issued.token, advice)


def _how_to_join(role: TokenRole) -> str:
    if role == "relay":
        return (
            "sudo tunnel service install relay --join TOKEN --public HOST\n"
            "Whoever uses this token gets the relays' key, and nothing takes that back."
        )
    return (
        "sudo tunnel service install agent --join TOKEN\n"
        f"Add {_AGENT_FLAGS[role]}. Without systemd, run `tunnel agent` with the same flags."
    )
