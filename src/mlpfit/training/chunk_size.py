"""Forwarding."""

from mlpfit.training.feed.schedule import *  # noqa: F403
