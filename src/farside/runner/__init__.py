"""What runs beside a job, and inside it. Standard library only, Python 3.9 and later."""
