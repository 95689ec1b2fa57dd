"""Stable addresses for etcd members and kubelets behind NAT."""
