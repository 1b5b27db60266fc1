"""Values and their parsing. Standard library only, Python 3.9 and later."""
