"""`python -m raycap`."""

from raycap.cli import main

main()
