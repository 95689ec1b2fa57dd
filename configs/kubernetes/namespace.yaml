apiVersion: v1
kind: Namespace
metadata:
  name: tunnel
  labels:
    # No lower level admits the host's network or a host directory. The pods ask for no privilege.
    pod-security.kubernetes.io/enforce: privileged
