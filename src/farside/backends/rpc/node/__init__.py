"""The far side of those calls."""
