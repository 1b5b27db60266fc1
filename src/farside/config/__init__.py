"""Reads the files that users write: job files, env files, TOML and YAML."""
