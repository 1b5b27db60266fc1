"""The Python interface, and every decision that is the same on all targets."""
