"""Finds and deletes what nothing uses in a state folder. It runs on the machine that has it."""
