"""Hosts, NAT routers and an internet in network namespaces, and real programs to run on them."""
