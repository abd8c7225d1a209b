"""Forwarding."""

from mlpfit.cli.commands import *  # noqa: F403
