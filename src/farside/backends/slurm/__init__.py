"""Slurm. `backend.py` is the submitter's side, and `node` runs on the cluster."""
