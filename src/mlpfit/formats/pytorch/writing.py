"""Forwarding."""

from mlpfit.formats.pytorch import *  # noqa: F403
