"""Following the Kubernetes recipes of `tunnel advertise` as a user would."""

import json

from tunnel.demo.daemons import Agent, Daemon, Relay


def advice(daemon: Daemon, node, program, *options) -> dict:
    return json.loads(daemon.cli("advertise", node, "--for", program, *options, "--json").stdout)


def paste_files(machine, daemon: Daemon, node, program, *options):
    """Give a shell on `machine` each printed block that is meant to be run."""
    text = daemon.cli("advertise", node, "--for", program, *options).stdout
    blocks = [block for block in text.split("\n\n") if block.startswith("# Run as root")]
    machine.run("sh", "-e", input="\n".join(blocks) + "\n")


def add_hosts(host, recipe):
    for line in recipe["hosts"]:
        address, name = line.split()
        host.resolve(name, address)


def restart_with(daemon: Daemon, *flags):
    daemon.kill()
    daemon.flags += flags
    daemon.start()


def start_agent(relay: Relay, host, token, *flags) -> Agent:
    """For a node that was invited earlier, so that its recipe could be asked for."""
    agent = Agent(host, "--join", token, *flags).start()
    relay.wait_until_online(host.name)
    return agent
