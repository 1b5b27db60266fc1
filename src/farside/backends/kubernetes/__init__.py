"""Kubernetes. `node` runs in the pod, and the rest on the submitter's side."""
