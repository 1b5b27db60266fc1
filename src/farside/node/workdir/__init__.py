"""A job's working directory: laying it out, telling what the job wrote, and keeping that."""
