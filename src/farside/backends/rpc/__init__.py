"""Calls a backend that runs on another machine. This is the submitter's side."""
