"""Warm starts for scripts: which libraries to import ahead, and how a fork runs the script."""
