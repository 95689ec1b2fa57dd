"""Who belongs to the cluster, with which key, role and addresses, and where that is kept."""
