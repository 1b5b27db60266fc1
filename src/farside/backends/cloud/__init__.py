"""Machines that are rented from a cloud, and that take their jobs from a queue in a bucket."""
