"""Forwarding."""

from mlpfit.formats.files import *  # noqa: F403
