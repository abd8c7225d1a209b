"""Forwarding."""

from mlpfit.formats.keras import *  # noqa: F403
