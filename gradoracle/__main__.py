"""`python -m gradoracle`."""

from gradoracle.cli import main

main(prog_name="gradoracle")
