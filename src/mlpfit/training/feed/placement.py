"""Old names, until the table recipe has moved to `mlpfit.training.runner`."""

from contextvars import ContextVar

from mlpfit.training.devices import *  # noqa: F403

core_share: ContextVar[int | None] = ContextVar("core_share", default=None)
