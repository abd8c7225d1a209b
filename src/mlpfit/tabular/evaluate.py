"""Forwarding."""

from mlpfit.tabular.scores import *  # noqa: F403
