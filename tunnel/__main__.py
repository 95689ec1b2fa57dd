"""Runs the command as `python -m tunnel`."""

from tunnel.cli.main import main

main()
