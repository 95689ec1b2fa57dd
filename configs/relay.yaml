# One relay, with its registry in SQLite:  tunnel relay --config relay.yaml
# Each key is a flag's name. Only `public` is required; docs/configuration.md lists them all.

# What agents and clients dial. In a cloud this is seldom one of the host's own addresses.
public: 203.0.113.1

# Agents link here, on UDP and on TCP. With no host, all addresses.
listen: :4433

# Each service of each node gets one of these TCP ports, for good.
ports: 20000-29999

# By default only this host and the nodes' own addresses get in, and the latter only to services
# that turn away anonymous clients. What is listed here reaches every service.
# allow:
#   - 198.51.100.0/24

# Many nodes behind one port, picked by the TLS server name.
# sni:
#   0.0.0.0:10250: kubelet

# HTTP CONNECT, for the egress selector of a kube-apiserver on this host.
# proxy: unix:/run/tunnel-relay/proxy.sock

# /metrics, /healthz and /readyz. They ask for no password, so keep them off the internet.
metrics: 127.0.0.1:9433
