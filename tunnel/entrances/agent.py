"""An agent's entrances: forwards, the mesh and the CONNECT proxy."""

import socket
from functools import partial

from tunnel.address import Address, covers, overlap
from tunnel.config.agent import AgentSettings
from tunnel.entrances.admission import admit_own_host
from tunnel.entrances.balancer import Balancer
from tunnel.entrances.configured import ConfiguredListeners, OnAccept, Where
from tunnel.entrances.names import AddressBook
from tunnel.entrances.proxy import ConnectProxy
from tunnel.entrances.virtual import MESH_HOST, VirtualListeners
from tunnel.io.loop import Loop
from tunnel.io.own_addresses import OwnHost
from tunnel.io.switch import Switch
from tunnel.io.tasks import Tasks
from tunnel.protocol.directory import Directory, Node, Role, Target

_MESH_NAMES = frozenset([MESH_HOST, "localhost"])
API_ENDPOINT = Address("127.0.0.1", 16443)
_API = "apiserver"


class AgentEntrances:
    def __init__(self, loop: Loop, tasks: Tasks, switch: Switch, name: str) -> None:
        self._tasks = tasks
        self._events = loop.events
        self._switch = switch
        self._name = name
        self._own_host = own_host = OwnHost()
        self._configured = ConfiguredListeners(loop)
        self._mesh = VirtualListeners(loop, own_host, self._accept_mesh, self._report_taken)
        self._proxy = ConnectProxy(loop, tasks, switch, own_host, own_node=name)
        self._api = Balancer(tasks, loop.events, switch, API_ENDPOINT, lazy=True)
        self._api_port = VirtualListeners(loop, own_host, self._accept_api, self._api_taken)
        self._balancers: dict[Address, Balancer] = {}
        self._settings: AgentSettings | None = None
        self._directory = Directory()
        self._role: Role | None = None

    def apply(self, settings: AgentSettings, directory: Directory) -> None:
        """Raises TunnelError if a configured address cannot be bound. Then apply the old ones."""
        node = directory.nodes.get(self._name)
        role = node.role if node and not node.revoked else None
        changed = settings is not self._settings or role is not self._role
        replaced = any(overlap(API_ENDPOINT, own) for own in settings.tcp_addresses)
        serves_api = settings.network and not replaced
        if not serves_api:  # first, since a --forward may be taking its place
            self._api_port.close()
        if settings is not self._settings:
            self._configure(settings)
        self._place_api(directory, node if role and serves_api else None)
        self._settings, self._directory, self._role = settings, directory, role
        mesh_names = _MESH_NAMES if settings.mesh else frozenset()
        self._proxy.apply(settings.proxy, AddressBook(directory, mesh_names))
        self._mesh.apply(
            directory.nodes if settings.mesh else {},
            partial(self._mesh_addresses, settings),
            rules_changed=changed,
        )

    def close(self) -> None:
        """Stop accepting. Open flows go on."""
        self._configured.close()
        self._mesh.close()
        self._api_port.close()
        self._proxy.close()
        for balancer in (self._api, *self._balancers.values()):
            balancer.close()

    def _configure(self, settings: AgentSettings) -> None:
        wanted: dict[Where, OnAccept] = dict.fromkeys(settings.proxy, self._proxy.accept)
        balancers = {}
        for forward in settings.forward:
            if len(forward.targets) == 1:
                wanted[forward.address] = partial(self._carry, forward.targets[0])
            else:
                balancer = balancers[forward.address] = self._balancers.get(
                    forward.address
                ) or Balancer(self._tasks, self._events, self._switch, forward.address)
                wanted[forward.address] = balancer.accept
        self._configured.apply(wanted)
        for address in self._balancers.keys() - balancers.keys():
            self._balancers[address].close()
        for forward in settings.forward:
            if forward.address in balancers:
                balancers[forward.address].apply(forward.targets)
        self._balancers = balancers

    def _carry(self, target: Target, sock: socket.socket, source: Address) -> None:
        self._switch.carry(sock, target, str(source))

    def _place_api(self, directory: Directory, own: Node | None) -> None:
        members = (each for each in directory.nodes.values() if own and each.role is Role.MEMBER)
        serving = [each for each in members if each.key and not each.revoked and each.service(_API)]
        self._api.apply([Target(each.name, _API) for each in serving])
        self._api_port.apply(
            {own.name: own} if own else {},
            lambda node: {API_ENDPOINT: Target(node.name, _API)},
            rules_changed=False,
        )

    def _accept_api(self, _: Target, sock: socket.socket, source: Address) -> None:
        if admit_own_host(self._own_host, self._events, sock, source, "API endpoint"):
            self._api.accept(sock, source)

    def _api_taken(self, _: Target, error: str) -> None:
        message = f"the API endpoint is not served yet, and the agent keeps trying: {error}"
        self._events.warn("port_unavailable", message)

    def _accept_mesh(self, target: Target, sock: socket.socket, source: Address) -> None:
        if admit_own_host(self._own_host, self._events, sock, source, "--mesh"):
            self._carry(target, sock, source)

    def _mesh_addresses(self, settings: AgentSettings, node: Node) -> dict[Address, Target]:
        # A service that is exposed at its own mesh address must be able to bind it.
        local = node.name == self._name and not settings.netns
        held = {
            (exposed.name, exposed.address.port)
            for exposed in (settings.expose if local else ())
            if isinstance(exposed.address, Address) and covers(exposed.address.host, MESH_HOST)
        }
        return {
            Address(MESH_HOST, service.port): Target(node.name, service.name)
            for service in node.services
            if self._role
            and self._role.may_reach(service.name)
            and (service.name, service.port) not in held
        }

    def _report_taken(self, target: Target, error: str) -> None:
        if any(relay.host in self._own_host for relay in self._directory.relays):
            message = "leaving the mesh ports that are taken to the relay on this host"
            self._events.info("port_shared", message)
        else:
            self._events.warn(
                "port_unavailable",
                f"the mesh port of {target} is taken, which is fine only if a relay or the service "
                f"itself holds it; the agent keeps trying: {error}",
                node=target.node,
            )
