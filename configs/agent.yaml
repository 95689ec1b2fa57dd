# An agent:  TUNNEL_JOIN=TOKEN tunnel agent --config agent.yaml
# Each key is a flag's name, and none is required; docs/configuration.md lists them all.
# The token is needed only for the first start. As a variable it stays out of this file.

# auto dials QUIC, and falls back to TLS where UDP is blocked.
transport: auto

# Without `expose`, a member exposes etcd-peer, etcd-client and kubelet, and a worker kubelet.
# With it, only what it names. The agent dials nothing else, whatever a relay asks.
# expose:
#   etcd-peer: 192.168.1.10:2380
#   etcd-client:                     # no address: looked for on loopback, then on the host's own
#   kubelet: 127.0.0.1:10250
#   stats: unix:/run/stats.sock      # any other name is a service of your own
#   media: 127.0.0.1:7000-7003       # media-7000 to media-7003

# A local load balancer over the API servers that are healthy.
# forward:
#   127.0.0.1:6443: [cp-1/apiserver, cp-2/apiserver]

# With `true`, 127.0.0.1:20000 is the same service on every node, and its connections survive
# the loss of a relay.
mesh: false

# /metrics, /healthz and /readyz.
metrics: 127.0.0.1:9434
