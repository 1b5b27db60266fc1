"""Measures the targets on the testbed, each beside the bare tool that it drives.

Every measurement is a function that yields rows of (work, ours, baseline's name, baseline).
It runs in a new project folder, with a new state folder.
"""
