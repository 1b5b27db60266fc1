"""Batch schedulers. `backend.py` is the submitter's side, and `node` is the cluster's."""
