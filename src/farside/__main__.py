"""`python -m farside`."""

from farside.cli import main

main()
