"""What a script has set up around the function that it submits."""
