"""What runs on the machine of a job. Standard library only, Python 3.9 and later."""
