"""``python -m numcol``."""

from numcol.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
