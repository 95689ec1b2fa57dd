"""Relays, agents and their users' conversations, in the simulated world."""

import socket
from collections import Counter

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.simulation.world import Clock, Line, Process, SimulatedNetwork, Socket
from tunnel.address import Address
from tunnel.events import Events
from tunnel.identity import Identity
from tunnel.links.connection import ignore
from tunnel.protocol.directory import Directory, Node, Role, Target
from tunnel.protocol.enrolment import Enrolment, KnownRelay
from tunnel.switch.hub import Hub
from tunnel.switch.spoke import Spoke

PATTERN = bytes(range(251)) * 2000


class Talker:
    """Sends its messages at its own pace, and checks what it receives."""

    def __init__(self, clock, sock, messages, pause):
        self.clock, self.sock, self.pause = clock, sock, pause
        self.messages = list(messages)
        self.total = sum(messages)
        self.allowed = self.sent = self.received = 0
        self.shut = self.at_end = False
        self.outcome = None
        self._speak()

    def _speak(self):
        if self.messages and not self.outcome:
            self.allowed += self.messages.pop(0)
            self.clock.call_later(self.pause, self._speak)
        self._work()

    def _work(self):
        if self.outcome:
            return
        try:
            self._read()
            self._write()
        except ConnectionError:
            self.outcome = "reset"
        if self.shut and self.at_end:
            self.outcome = "clean"
        if self.outcome:
            self.sock.close()
        blocked = self.sent < self.allowed
        self.sock.watch(not self.at_end and self._work, blocked and self._work, self._work)

    def _read(self):
        try:
            while data := self.sock.recv(1 << 20):
                assert data == PATTERN[self.received : self.received + len(data)]
                self.received += len(data)
            self.at_end = True
        except BlockingIOError:
            pass

    def _write(self):
        if self.sock.broken:
            raise ConnectionResetError
        try:
            while self.sent < self.allowed:
                self.sent += self.sock.send(PATTERN[self.sent : self.allowed])
        except BlockingIOError:
            return
        if self.sent == self.total and not self.shut:
            self.shut = True
            self.sock.shutdown(socket.SHUT_WR)


class Conversation:
    def __init__(self, cluster, entrance, exit, up, down, pause):
        self.cluster, self.down, self.pause = cluster, down, pause
        self.entrance, self.exit = entrance, exit
        self.service = f"s{len(cluster.conversations)}"
        cluster.conversations[self.service] = self
        self.server = None
        self.doomed = False  # a fault that no flow can survive has hit it
        self.began = cluster.clock.now
        near, far = Socket.pair(cluster.clock)
        self.client = Talker(cluster.clock, near, up, pause)
        entrance.switch.carry(far, Target(exit.name, self.service), "user")

    def serve(self):
        assert self.server is None, "the exit dialled twice"
        near, far = Socket.pair(self.cluster.clock)
        self.server = Talker(self.cluster.clock, near, self.down, self.pause)
        return far

    @property
    def over(self):
        return self.client.outcome and (not self.server or self.server.outcome)


class Relay:
    def __init__(self, cluster, address):
        self.cluster, self.address, self.name = cluster, address, str(address)

    def start(self):
        cluster = self.cluster
        self.process = Process(cluster.clock)
        self.events = Events(lambda: cluster.clock.now)
        self.hub = Hub(self.process, self.events, cluster.relay_key, join=None, on_offer=ignore)
        self.hub.set_directory(cluster.directory)
        self.switch = self.hub.switch


class Agent:
    def __init__(self, cluster, name, transport):
        self.cluster, self.name, self.transport = cluster, name, transport
        self.identity = cluster.new_identity()
        self.may_be_unaware_until = 0.0
        rng = cluster.clock.rng
        self.lines = {
            each: Line(cluster.clock, rng.uniform(0.001, 0.05)) for each in cluster.relays
        }

    def start(self):
        cluster = self.cluster
        self.process = Process(cluster.clock)
        self.events = Events(lambda: cluster.clock.now)
        first = KnownRelay(next(iter(cluster.relays)), cluster.relay_key.fingerprint)
        known = getattr(self, "enrolment", Enrolment(self.name, (first,)))
        self.spoke = Spoke(
            self.process,
            self.events,
            self.identity,
            SimulatedNetwork(self.process, self.name, self.lines, cluster.relays),
            self,
            known,
            transport=self.transport,
            direct=False,
            on_enrolment=lambda enrolment: setattr(self, "enrolment", enrolment),
            on_directory=ignore,
            on_fatal=cluster.fatal.append,
        )
        self.switch = self.spoke.switch
        self.spoke.start()

    def dial(self, service, guarded, done):
        conversation = self.cluster.conversations[service]
        delay = self.process.rng.choice([0, 0, 0.05])
        self.process.call_later(delay, lambda: done(conversation.serve()))


class Cluster:
    def __init__(self, seed, relays, transports):
        self.clock = Clock(seed)
        self.conversations = {}
        self.fatal = []
        self.relay_key = self.new_identity()
        addresses = [Address(f"relay{index}", 4433) for index in range(relays)]
        self.relays = {address: Relay(self, address) for address in addresses}
        self.agents = [Agent(self, f"n{index}", each) for index, each in enumerate(transports)]
        nodes = {a.name: Node(a.name, Role.MEMBER, a.identity.fingerprint) for a in self.agents}
        self.directory = Directory(1, nodes, tuple(addresses))
        self.daemons = [*self.relays.values(), *self.agents]
        for daemon in self.daemons:
            daemon.start()

    def new_identity(self):
        return Identity(Ed25519PrivateKey.from_private_bytes(self.clock.rng.randbytes(32)))

    def is_whole(self):
        return all(
            daemon.process.alive and daemon.switch.online(agent.name)
            for daemon in self.daemons
            for agent in self.agents
        )

    def counts(self):
        return sum((daemon.events.counts for daemon in self.daemons), Counter())
