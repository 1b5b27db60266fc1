"""Supervises one attempt: its process, output, limits and ending."""
