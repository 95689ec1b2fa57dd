"""The limits and timeouts of flows and links, each with its reason. Times are in seconds."""

KIB = 1024
MIB = 1024 * KIB

# Frames
MAX_CHUNK = 512 * KIB  # the more one system call moves, the less each byte costs
MAX_PAYLOAD = MAX_CHUNK + 4 * KIB  # a chunk and an opening; also the longest offer
MAX_RELAY_PAYLOAD = 8 * MIB  # a relay's directory, with every port in use
MAX_HELLO = 2 * KIB  # all that a stranger may send, once TLS is up
MAX_CHALLENGE = 64 * KIB  # room for hundreds of key rotations

# Flows
FIRST_WINDOW = 64 * KIB  # both ends assume it, so a new flow sends without asking
MAX_WINDOW = 16 * MIB  # fills 600 Mbit/s at 100 ms
PEER_BUDGET = 128 * MIB  # what all of one node's windows may grow by
PROCESS_BUDGET = 512 * MIB
MAX_EARLY_FRAMES = 4096
FRAME_UPKEEP = 64  # a flow holds one frame for this much of its window: each costs memory by itself
MAX_FLOWS = 16_384  # to and from one node; a large control plane holds a few thousand
MAX_WORKER_FLOWS = 2048  # a worker opens none beyond these: each may hold two first windows
SWEEP = 0.13  # an ACK waits one or two of these, so that it rides with etcd's next heartbeat
FIRST_SYNC = 0.6  # two sweeps and a long round trip; known losses do not wait for it
LAST_SYNC = 8.0
RESUME_WINDOW = 30.0  # outlasts a router's hiccup, yet etcd is not left hanging for long
OFFLINE_AFTER = 2.0  # twice etcd's election timeout: waiting longer helps nobody

# Liveness
IN_USE_FOR = 5.0
QUIET = 0.12  # just over etcd's heartbeat, which then makes probes needless
KEEP_ALIVE = 10.0  # NATs forget idle UDP after 30 s
KEEP_SPARES_ALIVE = 60.0  # and idle TCP after minutes; no flow waits on these connections
KEEP_FLOWS_ALIVE = 1.0  # with idle flows open: a lost mapping is mended before OFFLINE_AFTER
TCP_KEEP_ALIVE = 15  # on users' sockets, as in Go; nine unanswered probes reset the flow
MIN_PATIENCE = 0.1  # the least wait for an answer: a busy host pauses this long
IDLE_PATIENCE = 3.0  # with no flow at stake; or a relay's pause would set off a storm of dials
IDLE_OFFLINE_AFTER = KEEP_ALIVE + IDLE_PATIENCE + OFFLINE_AFTER  # an idle agent is back by then
LEAVE_QUIC_AFTER = 1.0  # TLS takes over at once; QUIC mends most faults, so it is kept this long
GIVE_UP_AFTER = 30.0  # on a connection that answers no probe

# Links
MAX_RELAYS = 16  # every token lists them, and every agent links to each
MAX_LANES = 8
MAX_CONNECTIONS = 32  # of one link: its lanes, and dials that crossed
MAX_QUIC_CONNECTIONS = 4  # among them; each can hold a partial frame on every stream
LANE_IDLE = 30.0
LATE_FRAMES_WAIT = 0.002  # at most; a quick answer to what went before them is back by then
QUEUE_CAP = 32 * MIB  # two full windows; past it DATA is dropped, and sent again later
PACKET_QUEUE = 256 * KIB  # on one connection; past it packets are dropped, as by a router
QUIC_UNCONFIRMED = 16 * MIB  # the most that aioquic is given to keep for sending again
QUIC_KEY_PACKETS = 1 << 22  # under one key; half of what RFC 9001 allows
SEGMENT = 1220  # TCP's; fits the smallest MTU of IPv6, which nearly every path carries
SMALL_SEGMENT = 536  # fits the smallest of IPv4, for the paths that do not
MAX_STREAMS = 102  # aioquic lets a peer open 128
PENALTY = 10.0  # how long a node that broke the protocol is kept out

# The datagram pipe
SAFE_DATAGRAM = 1200  # QUIC's least, so every path that carries the link carries it
LARGE_DATAGRAMS = (1472, 1452, 1392)  # fill an MTU of 1500 by IPv4 and by IPv6, and one of 1420
SIZE_PROBE_AFTER, SIZE_PROBE_EVERY = 256 * KIB, 0.1  # slower traffic gains little by large ones
SIZE_PROVEN_FOR = 0.35  # so a path that shrinks costs less than etcd's election timeout
MAX_PARTIAL_BYTES = 1 * MIB  # of one connection's frames that lack a piece; the largest is half
MAX_PARTIAL_AGE = 1.0

# Sending twice
MAX_COPIED = 1000  # bytes of a frame: it fits one packet, and is no bulk
COPIED_FRAMES_PER_SECOND = 100  # a flow that sends more is no heartbeat
COPIES_PER_SECOND, COPY_BURST = 250, 50  # on one link; under 1 Mbit/s of heartbeats
MOST_COPY_DELAY = 0.15  # a second path that is slower by more would save nothing over a failover

# Sealing
KEY_BYTES = 1 << 36  # under one key; a fifth of what RFC 8446 allows AES-GCM
REPLAY_WINDOW = 2048  # packets by which one may be overtaken
MAX_PAST_RUNS = 65_536  # of other agents, remembered against replays; then the run key is renewed

# Direct paths
MAX_DIRECT = 64  # links and attempts; further peers stay on the relay
MAX_CANDIDATES = 8
BIRTHDAY_SOCKETS = 256  # behind the symmetric NAT; each probe then has a chance of 1 in 252
BIRTHDAY_PROBES = 2000  # which all miss 3 times in 10,000
BIRTHDAY_PROBES_PER_SECOND = 250

# Services
MAX_SERVICES = 4096  # of one node; each takes a port on every relay, and NodePorts are 2,768

# Dialling
HANDSHAKE_TIMEOUT = 5.0
REPLY_TIMEOUT = 30.0  # for a request's reply, which may be the whole registry
URGENT_PACE = 0.2  # between dials while flows wait to be resumed
STEADY_PACE = 1.0  # between dials with nothing at stake
CROWDED_PACE = 9.0  # at most, while a relay has more dials than it can answer
SLOWEST_PACE = 15.0  # for a transport that is blocked while the other works
AFTER_REFUSAL = 3.0  # before the next dial; SLOWEST_PACE if only the operator can help
HEAD_START = 0.2  # of QUIC over TLS, and of one address over the next
STANDBY_ABOVE = 250  # nodes; for fewer, a relay easily keeps every connection of idle workers
STANDBY_AFTER = 120.0  # without a flow or a packet; a scrape once a minute keeps the whole link
LEAVE_STANDBY_AFTER = 0.5  # so that handshakes and a change of pipe do not delay a short request
RETURNS_PER_SECOND = 160  # of standby workers to a restarted relay; each takes it some milliseconds
LONGEST_RETURN = 32.0  # what 5,000 nodes need at that rate

# Strangers
MAX_HANDSHAKES = 512  # over TLS, at once; the oldest from the busiest source makes room
MAX_QUIC_HANDSHAKES = 128  # fewer, since a few datagrams can make aioquic hold a megabyte or two
WASTED_TLS_PER_SECOND = 100  # by one source; or its flood would keep others in the backlog
LONGEST_BACKLOG = 1.5  # or a busy relay would serve only dials that are about to time out
MAX_JOINS = 512  # waiting for the registry's store
SPARE_DESCRIPTORS = 64  # that no client gets, so that links, joins and commands go on
RETRY_ABOVE = 64  # handshakes; then a QUIC dialler must first prove its address
QUIC_HANDSHAKES_PER_SECOND = 120  # each takes some milliseconds from the open flows
MAX_HANDSHAKE_BYTES = 64 * KIB  # on the wire, with retransmissions
