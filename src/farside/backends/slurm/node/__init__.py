"""What runs on the cluster: the login node's queue, and each allocation."""
