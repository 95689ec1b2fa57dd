"""How much configuration is read before it is refused."""

MAX_FILE_BYTES = 512 * 1024  # about 2,000 declared nodes
MAX_DEPTH = 8  # the deepest real value, a declared node's port, is at depth 5
MAX_VALUES = 50_000  # counted with aliases expanded, so a small file cannot stand for a huge one
MAX_SOCKET_PATH_BYTES = 107  # the kernel's sun_path
MAX_DURATION = 10 * 365 * 86400.0  # keeps every deadline a representable date
MAX_NODE_IPS = 16
