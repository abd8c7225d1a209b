"""`python -m mlpfit` is the `mlpfit` command."""

from mlpfit.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
