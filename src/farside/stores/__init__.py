"""Where jobs and code are kept."""
