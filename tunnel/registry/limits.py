"""The registry's limits and timeouts."""

MAX_NODES = 5000  # the largest cluster that Kubernetes supports
MAX_SERVICES = 4096  # for each node, withdrawn ones included; the NodePort range has 2,768
MAX_NODE_IPS = 16
MAX_RELAYS = 16  # every token lists them, and every agent links to each
MAX_TOKEN_CHARACTERS = 16384  # room for that many relays with the longest host names
BUILT_IN_SHARE = 10  # one port in this many is kept from users' own services, for new nodes

SECRET_BYTES = 16
MAX_BATCH = 100  # changes in one write: short for the event loop, and one etcd transaction
OFFER_PAUSE_SECONDS = 0.2  # a node that keeps changing its offer causes five writes a second
RETRY_SECONDS = 1.0  # between attempts on a store that is down
