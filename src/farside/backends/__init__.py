"""The seam between the client and the places where jobs run, and those places."""
