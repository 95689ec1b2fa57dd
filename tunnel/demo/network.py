"""Wires hosts into an internet and into sites behind NAT. No route leads off the machine."""

from tunnel.demo.host import Host

# Both ends of a line share this address and skip ARP, so no lookup adds delay to a fault.
_LINE_MAC = "02:00:00:00:00:01"


def make_internet(host: Host) -> None:
    host.sysctl("net.ipv4.ip_forward", 1)
    host.ip("route add blackhole default")


def plug_in(edge: Host, internet: Host, port: str, address: str | None) -> None:
    """Join `edge`, by its device `wan`, to the internet's device `port`."""
    internet.ip(
        f"link add {port} address {_LINE_MAC} type veth"
        f" peer name wan address {_LINE_MAC} netns {edge.pid}",
        f"link set {port} arp off up",
    )
    edge.ip("link set wan arp off up")
    if address:
        internet.ip(f"route add {address} dev {port}")
        edge.ip(f"address add {address}/32 dev wan", "route add default dev wan")
        edge.address = address


def make_router(router: Host, subnet: str) -> None:
    """Give it the LAN `subnet`.0/24, and drop whatever arrives from outside unasked."""
    router.sysctl("net.ipv4.ip_forward", 1)
    router.ip("link add lan up type bridge", f"address add {subnet}.1/24 dev lan")
    # A packet that the router accepted for itself would leave an entry that spoils hole punching.
    router.nft("""
        table inet firewall {
            chain input {
                type filter hook input priority filter
                iifname "wan*" ct state != { established, related } drop
            }
            chain forward {
                type filter hook forward priority filter; policy drop
                ct state { established, related } accept
                iifname "lan" ct state != invalid accept
                ct status dnat accept
            }
        }""")


def translate(router: Host, rule: str) -> None:
    """Replace the router's source NAT by the nftables `rule`."""
    router.nft(f"""
        table ip nat {{ chain out {{ type nat hook postrouting priority srcnat; }}; }}
        flush chain ip nat out
        add rule ip nat out oifname "wan*" {rule}
        add rule ip nat out oifname "wan*" snat to {router.address}""")


def join_lan(host: Host, router: Host, address: str, device: str = "eth0") -> None:
    subnet, _, number = address.rpartition(".")
    router.ip(
        f"link add lan{number} type veth peer name {device} netns {host.pid}",
        f"link set lan{number} master lan up",
    )
    host.ip(
        f"link set {device} up",
        f"address add {address}/24 dev {device}",
        f"route add default via {subnet}.1",
    )
    host.address = address
