"""What to tell etcd and Kubernetes so that they use the tunnel."""
