"""The parts of the manual that are made by code."""
