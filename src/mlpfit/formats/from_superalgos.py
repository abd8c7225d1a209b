"""Forwarding."""

from mlpfit.formats.superalgos import *  # noqa: F403
