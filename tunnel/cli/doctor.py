"""`tunnel doctor`."""

import os
from functools import partial
from pathlib import Path

import click

from tunnel.admin.client import NotRunning, get_directory, get_status
from tunnel.admin.state import find_state
from tunnel.cli.options import config_option, json_option, state_option
from tunnel.cli.output import show
from tunnel.config.agent import AgentSettings
from tunnel.config.kind import KINDS, kind_of
from tunnel.config.load import load_settings
from tunnel.config.relay import RelaySettings
from tunnel.daemon.enrolment import EnrolmentFile
from tunnel.daemon.report import agent_details
from tunnel.doctor.agent import check_agent
from tunnel.doctor.context import AgentContext, RunningProcess
from tunnel.doctor.device import check_device
from tunnel.doctor.finding import Check, Finding, failed
from tunnel.doctor.relay import RelayChecks
from tunnel.doctor.text import render
from tunnel.errors import TunnelError, UsageError
from tunnel.events import Events
from tunnel.identity import Identity
from tunnel.io.loop import Loop
from tunnel.registry import sqlite, token


@click.command()
@state_option
@config_option("The process's config: for its state directory, and for a stopped agent's services.")
@click.option("--join", metavar="TOKEN", help="Check this token and its relay; not spent.")
@json_option
def command(state: Path | None, config: Path | None, join: str | None, as_json: bool) -> int:
    """Check each hop of an agent or a relay, and name the fix for each fault.

    Exits 1 if a check fails. A warning, such as for a service that is not started yet, does not.
    """
    if join is not None:
        token.decode_for_agent(join, None)
    kind = kind_of(config) if config else "agent" if join else None
    if config and kind and not state:
        settings = load_settings(KINDS[kind], config, os.environ, {})
        assert isinstance(settings, AgentSettings | RelaySettings)
        state = settings.state
    state = state or (find_state(kind) if kind else find_state("agent", "relay"))
    try:
        findings = _examine(state, config, join)
    except UsageError:
        raise
    except TunnelError as error:
        findings = [Check("process").fail(str(error), "once that is done, run this again")]
    show(as_json, {"ok": not failed(findings), "findings": findings}, render(findings))
    return int(failed(findings))


def _examine(state: Path, config: Path | None, join: str | None) -> list[Finding]:
    running = _running(state)
    loop = Loop()
    if running and running.status.relay:
        if join:
            raise UsageError(f"{running.state} is a relay's; use --join on the node that will join")
        return loop.run(partial(RelayChecks(running, running.status.relay).run, loop))
    if not running and (
        (state / sqlite.FILE_NAME).exists() or (config and kind_of(config) == "relay")
    ):
        fix = "start it with `tunnel relay`; if it has exited, its log's last line says why"
        return [Check("process", "relay").fail(f"no relay is running in {state}", fix)]
    flags = {"state": [str(state)], "join": [join] if join else []}
    settings = load_settings(AgentSettings, config, os.environ, flags)
    agent = _agent(settings, running)
    device = check_device(agent.state, agent.details)
    return loop.run(partial(check_agent, loop, agent)) + device


def _running(state: Path) -> RunningProcess | None:
    try:
        return RunningProcess(state, get_status(state), get_directory(state))
    except NotRunning:
        return None


def _agent(settings: AgentSettings, running: RunningProcess | None) -> AgentContext:
    state = settings.state
    try:
        stored = EnrolmentFile(settings, Events())
        enrolment, directory = stored.initial, stored.directory
    except UsageError as error:
        if not running:
            raise TunnelError(
                f"nothing is running in {state}, and no agent has joined from there; pass the "
                "process's --state or --config, or check a token's relay with --join TOKEN"
            ) from error
        enrolment, directory = None, running.directory
    joined = enrolment and not enrolment.secret and (state / "key").exists()
    node = enrolment and directory.nodes.get(enrolment.name)
    details = running and running.status.agent
    return AgentContext(
        state,
        details or agent_details(settings, node.role if node else None, settings.expose),
        running.directory if running else directory,
        running,
        enrolment,
        Identity.load(state / "key") if joined else None,
    )
