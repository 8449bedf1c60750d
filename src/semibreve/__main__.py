"""`python -m semibreve`."""

from semibreve.cli.main import main

main()
