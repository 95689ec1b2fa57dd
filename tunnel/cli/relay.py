"""`tunnel relay`."""

from collections.abc import Callable

import click

from tunnel.cli.options import settings_options
from tunnel.config.relay import RelaySettings


@click.command()
@settings_options(RelaySettings)
def command(load: Callable[[], RelaySettings]) -> None:
    """Run a relay, which gives nodes their addresses.

    Agents must reach the --listen port on UDP and TCP. SIGHUP reloads the config, and SIGTERM
    drains the flows and exits.
    """
    # Imported here, so that --help and shell completion stay quick.
    from tunnel.daemon.process import run_daemon
    from tunnel.relay import open_relay

    run_daemon(load, open_relay)
