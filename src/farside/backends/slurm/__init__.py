"""Slurm, as a scheduler for `backends/batch`. All of it runs on the cluster."""
