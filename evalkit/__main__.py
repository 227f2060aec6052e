"""The entry point of `python -m evalkit`."""

from evalkit.cli.main import main

main()
