"""Forwarding."""

from mlpfit.tabular.reading.ranges import *  # noqa: F403
