"""How much load `tunnel bench` will make, and when it distrusts its own timing."""

MIN_RATE = 0.1
MAX_RATE = 50_000  # beyond what one Python process can send, so more would only measure itself
MAX_DURATION = 24 * 3600.0
MAX_TIMEOUT = 300.0
MAX_CONNECTIONS = 500  # each takes a descriptor, and a process often has only 1,024
MAX_SIZE = 1024 * 1024  # etcd refuses a request over 1.5 MiB
MAX_ETCD_HISTORY = 256 * 1024 * 1024  # puts stay until compaction, and etcd's quota is 2 GiB
ETCD_PUT_OVERHEAD = 200  # the key, its revision and its share of a page, in bytes

LATE = 0.005  # a request that starts later than this was held up, by more than timer slack
LATE_SHARE = 0.01  # more late starts than this show in p99
LONG_STALL = 0.05  # one stall this long shows in the maximum, however rare
BUSY_CORE_SHARE = 0.85  # Python's threads share one core, and this much of it is saturation
BULK_RETRY = 0.5  # the pause before a failed bulk transfer starts again
