"""What runs on a rented machine, or in `farside worker`."""
