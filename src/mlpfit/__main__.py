"""`python -m mlpfit` is the `mlpfit` command."""

import sys

from mlpfit.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
