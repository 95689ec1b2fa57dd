"""A relay under a memory cap, and a stranger on the lab's internet."""

import contextlib
import itertools
import resource
from time import monotonic

import psutil
import pytest

from tests.lab.echo import echoes
from tests.lab.lab import Lab
from tests.scenarios.limits import strangers
from tests.scenarios.limits.mocks import invited
from tests.scenarios.limits.site import Site
from tunnel.demo.daemons import Agent
from tunnel.demo.processes import wait_for
from tunnel.events import BURST
from tunnel.limits import HANDSHAKE_TIMEOUT, MAX_HELLO, MIB
from tunnel.protocol.frames import CONTROL, Frame

pytestmark = [pytest.mark.lab, pytest.mark.heavy]
MEMORY_CAP = 256 * MIB
LONGEST_FLOOD = 60
_numbers = itertools.count()


def public_site(lab, *limits):
    hosts = lab.host("relay"), lab.hidden_host("a"), lab.hidden_host("b")
    site = Site(lab, *hosts, under=("prlimit", f"--data={MEMORY_CAP}", *limits))
    site.stranger, site.newcomers = lab.host("stranger"), lab.hidden_host("newcomers")
    site.port = (site.relay.host.address, 4433)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return site


@pytest.fixture(scope="module")
def site():
    with Lab() as lab:
        yield public_site(lab)


def newcomer(site, transport):
    name = f"new{next(_numbers)}"
    flags = ("--join", invited(site.relay, name), "--transport", transport)
    return name, Agent(site.newcomers, *flags, state=site.newcomers.folder / name)


def weather(site, load, steps, transport):
    """Takes at least `steps` of the load, and goes on until an agent has joined through it."""
    name, agent = newcomer(site, transport)
    logged, began, joined = len(site.relay.log()), monotonic(), False
    with site.unharmed_flows() as traffic, contextlib.closing(load):
        for step, _ in enumerate(itertools.islice(load, 20 * steps), 1):
            if step == steps // 2:
                agent.start(wait=False)
            if step % (steps // 10) == 0:
                assert monotonic() - began < LONGEST_FLOOD, f"at step {step}"
                if joined := step >= steps and site.relay.node(name)["online"]:
                    break
        took, stall = monotonic() - began, max(each.stall(began) for each in traffic.streams)
    agent.kill()
    assert joined
    lines = site.relay.log()[logged:].count("\n")
    assert lines < 2 * (BURST + 5 * (monotonic() - began))  # at most two kinds of warning
    memory = psutil.Process(site.relay.process.pid).memory_info().rss / MIB
    print(f"{step} in {took:.1f} s: stall {stall:.2f} s, {lines} log lines, {memory:.0f} MiB")


def test_garbage_datagrams(site):
    weather(site, strangers.garbage(site.stranger, site.port), 50_000, "quic")


def test_idle_and_half_finished_tls_handshakes(site):
    weather(site, strangers.unfinished_tls(site.stranger, site.port), 5000, "tls")
    assert site.count("limit_reached", "handshakes") > 0
    assert site.count("limit_reached", "handshake_rate") > 0


def test_half_finished_quic_handshakes(site):
    weather(site, strangers.unfinished_quic(site.stranger, site.port), 5000, "quic")
    assert site.count("quic_retry") > 1000


def test_quic_handshakes_that_claim_the_most_memory(site):
    weather(site, strangers.quic_with_gaps(site.stranger, site.port), 2500, "quic")


def test_a_flood_of_refused_connections_hides_no_other_problem(site):
    before = site.relay.status()
    address = (site.echo.host, site.echo.port)
    weather(site, strangers.refused_connections(site.stranger, address), 10_000, "auto")
    assert site.count("source_refused", "forbidden") >= 10_000
    kinds = {each["event"] for each in site.relay.status()["problems"]}
    assert kinds >= {"source_refused", *(each["event"] for each in before["problems"])}
    assert "source_refused" not in str(site.relay.node("a")["last_error"])


def test_an_oversized_hello_is_cut_off_at_once_and_silence_at_the_deadline(site):
    silent = site.newcomers.connect(site.port)
    with strangers.tls_context().wrap_socket(site.newcomers.connect(site.port)) as tls:
        tls.recv(4096)
        tls.sendall(Frame(CONTROL, 1, payload=bytes(MAX_HELLO + 1)).encode()[:100])
        assert tls.recv(1) == b""
    assert site.count("handshake_ended", "malformed") == 1
    silent.settimeout(3 * HANDSHAKE_TIMEOUT)
    assert silent.recv(1) == b""
    assert site.count("handshake_ended", "timeout") >= 1


def test_running_out_of_descriptors(lab):
    site = public_site(lab, "--nofile=256")
    relay = psutil.Process(site.relay.process.pid)
    with site.unharmed_flows():
        weather(site, strangers.unfinished_tls(site.stranger, site.port), 1000, "tls")
        assert site.count("limit_reached", "descriptors") == 0  # strangers alone cannot do it

        def served():
            with contextlib.suppress(ConnectionResetError):
                clients.append(site.relay.host.connect(site.echo))
                return echoes(clients[-1])

        clients = []
        assert 100 < sum(bool(served()) for _ in range(300)) < 256
        assert site.count("limit_reached", "descriptors") > 0
        newcomer(site, "tls")[1].start()

        logged = len(site.relay.log())
        relay.rlimit(psutil.RLIMIT_NOFILE, (3, 256))  # now not even the spare ones are there
        waiting = site.relay.host.connect(site.echo)
        wait_for(lambda: "reason=descriptors" in site.relay.log()[logged:], "a failed accept")
        for client in clients:
            client.close()
        wait_for(lambda: relay.num_fds() < 150, "the clients' descriptors")
        relay.rlimit(psutil.RLIMIT_NOFILE, (256, 256))
        assert echoes(waiting)
