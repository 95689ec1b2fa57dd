"""A relay, three agents and an etcd cluster on one machine, behind NAT where it is allowed."""
