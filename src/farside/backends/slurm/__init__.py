"""Slurm. `target.py` is the submitter's side; the rest runs on the cluster."""
