"""Forwarding."""

from mlpfit.tabular.reading.cells import *  # noqa: F403
