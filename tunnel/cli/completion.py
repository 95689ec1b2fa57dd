"""`tunnel completion`: prints the script that makes a shell complete commands and flags."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    \b
    ~/.bashrc                   eval "$(tunnel completion bash)"
    ~/.zshrc, after compinit    eval "$(tunnel completion zsh)"
    ~/.config/fish/config.fish  tunnel completion fish | source
    """
    completion = get_completion_class(shell)
    assert completion
    click.echo(completion(context.find_root().command, {}, "tunnel", "_TUNNEL_COMPLETE").source())
