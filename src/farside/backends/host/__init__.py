"""Backends that hand jobs to the agent of the machine that they run on."""
