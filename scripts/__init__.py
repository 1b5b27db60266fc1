"""Tools for working on farside."""
