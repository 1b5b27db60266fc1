"""`python -m farside`."""

from farside.cli import main

main(prog_name="farside")
