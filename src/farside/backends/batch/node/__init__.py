"""What runs on a cluster, whatever its scheduler: the login node's queue, and each allocation."""
