# Node a of relay-declared.yaml, which starts with no token:  tunnel agent --config agent-declared.yaml

name: a

# One is enough: the agent learns of the others.
relay: [203.0.113.1, 198.51.100.1]

# Replace this with what `tunnel key --state /var/lib/tunnel-relay` prints on a relay.
relay-key: sha256:454349e422f05297191ead13e21d3db520e5abef52055e4964b82fb213f593a1

# Connections that enter at 127.0.0.1 survive the loss of either relay.
mesh: true
