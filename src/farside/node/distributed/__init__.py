"""Jobs of several processes or machines."""
