import signal
import socket
import stat

import psutil
import pytest

from tests.daemon.site import Site, get, reload
from tests.lab.echo import echoes
from tunnel.demo.daemons import Relay, free_ports


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_reload_changes_services_and_keeps_open_flows(site):
    flow = site.flow()
    site.agent_config.write_text(f"expose:\n  second: {site.echo}\n")
    reload(site.agent)
    site.flow("second")
    with pytest.raises(ConnectionResetError):
        site.host.connect(site.relay.address_of("a", "echo")).recv(1)

    site.relay_config.write_text("allow: [192.0.2.0/24]\nports: 30000-30100\nlog-format: json\n")
    assert "restart the process to change: ports" in reload(site.relay, '"reloaded"')
    assert site.relay.status()["relay"]["allow"] == ["192.0.2.0/24"]
    assert echoes(flow)


def test_a_bad_file_or_a_taken_port_leaves_the_running_config_in_force(site):
    flow = site.flow()
    site.relay_config.write_text("log-level: info\nalow: [192.0.2.0/24]\n")
    assert "relay.yaml:2" in reload(site.relay, "reload_failed")

    site.agent_config.write_text(f"expose: [kubelet]\nforward:\n  {site.echo}: a/kubelet\n")
    assert "in use" in reload(site.agent, "reload_failed")
    site.agent_config.unlink()
    assert "agent.yaml" in reload(site.agent, "reload_failed")

    assert site.agent.status()["agent"]["exposed"] == {"echo": site.echo}
    assert echoes(flow)
    site.flow()


@pytest.mark.parametrize("kind", ["relay", "agent"])
def test_sigterm_refuses_new_flows_and_lets_open_ones_finish(loopback, kind):
    port = free_ports(1)[0]
    site = Site(loopback, **{f"{kind}_flags": ("--metrics", f"127.0.0.1:{port}")})
    daemon, flow, address = getattr(site, kind), site.flow(), site.relay.address_of("a", "echo")
    daemon.process.signal(signal.SIGTERM)
    daemon.process.wait_for_log("draining")

    assert get(loopback, port, "/readyz") == (503, "draining\n")
    with pytest.raises(ConnectionError):
        loopback.connect(address).recv(1)
    assert echoes(flow)
    flow.shutdown(socket.SHUT_WR)
    assert flow.recv(1) == b""
    assert daemon.process.wait() == 0
    assert "flows_reset=0" in daemon.log()
    assert not (daemon.state / "admin.sock").exists()


def test_a_flow_that_outlasts_the_drain_is_reset_not_ended(site):
    flow = site.flow()
    assert site.agent.stop() == 0
    assert "flows_reset=1" in site.agent.log()
    flow.settimeout(10)  # well short of the resume window: the agent must have said so
    with pytest.raises(ConnectionResetError):
        flow.recv(1)


def test_a_second_signal_cuts_the_drain_short(site):
    flow = site.flow()
    site.relay.process.signal(signal.SIGTERM)
    site.relay.process.wait_for_log("draining")
    site.relay.process.signal(signal.SIGINT)
    assert site.relay.process.wait() == 0
    assert "flows_reset" not in site.relay.log()
    with pytest.raises(ConnectionResetError):
        flow.recv(1)


def test_systemd_hears_of_readiness_reloads_the_watchdog_and_the_stop(loopback):
    manager = loopback.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    manager.bind(path := str(loopback.folder / "notify"))
    manager.settimeout(30)
    env = {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "3600000000"}
    relay = loopback.lab.relay(loopback, env=env, wait=False)
    assert [manager.recv(100), manager.recv(100)] == [b"WATCHDOG=1", b"READY=1"]
    assert relay.status()["ready"]
    relay.process.signal(signal.SIGHUP)
    assert manager.recv(100).startswith(b"RELOADING=1\nMONOTONIC_USEC=")
    assert manager.recv(100) == b"READY=1"
    assert relay.stop() == 0
    assert manager.recv(100) == b"STOPPING=1"


def test_a_careless_shell_gives_neither_open_files_nor_few_descriptors(loopback):
    home = loopback.folder / "home"
    home.mkdir()
    careless = ("sh", "-c", 'umask 0; ulimit -Sn 256; cd "$HOME"; exec "$@"', "sh")
    options = {"under": careless, "env": {"HOME": str(home), "TMPDIR": str(home)}}
    relay = loopback.lab.relay(loopback, **options)
    agent = relay.join(loopback, name="a", **options)
    agent.process.wait_for((agent.state / "enrolment.json").exists, "the enrolment")
    for daemon in (relay, agent):
        assert mode(daemon.state) == 0o700
        assert {mode(path) for path in daemon.state.iterdir()} == {0o600}
        assert psutil.Process(daemon.process.pid).rlimit(psutil.RLIMIT_NOFILE)[0] > 256
    assert list(home.iterdir()) == []


def test_a_second_process_on_the_same_state_or_port_gets_one_line(loopback):
    relay = loopback.lab.relay(loopback)
    for state, cause in ((relay.state, "another tunnel process"), (relay.state / "x", "in use")):
        second = Relay(loopback, *relay.flags, state=state).start(wait=False)
        assert second.process.wait() == 1
        (line,) = second.log().splitlines()
        assert cause in line
    assert relay.status()["pid"] == relay.process.pid
