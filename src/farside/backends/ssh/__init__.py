"""Servers that are reached over SSH."""
