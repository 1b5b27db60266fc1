"""Slurm's commands, partitions, batch scripts and states."""
