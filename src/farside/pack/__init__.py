"""What travels with a job."""
