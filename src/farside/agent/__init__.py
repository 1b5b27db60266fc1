"""One machine's queue. Standard library only, Python 3.9 and later."""
