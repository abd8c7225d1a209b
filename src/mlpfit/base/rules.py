"""Forwarding."""

from mlpfit.base.arrays import *  # noqa: F403
