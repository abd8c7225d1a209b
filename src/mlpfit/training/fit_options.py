"""Old names, until the table recipe has moved to `mlpfit.training.options`."""

from mlpfit.training.options import Callback as Callback
from mlpfit.training.options import Logger as Logger
from mlpfit.training.options import checked


def parse_timeout(value: object, name: str) -> float | None:
    return checked("timeout", value)
