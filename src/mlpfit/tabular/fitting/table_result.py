"""Forwarding."""

from mlpfit.tabular.fitting.result import *  # noqa: F403
