"""Fetches a job's inputs, with a module for each kind of source."""
