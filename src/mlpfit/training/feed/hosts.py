"""Old names, until the table recipe has moved to the methods of `Placement`."""

from mlpfit.training.devices import Placement

from_first = Placement.from_first


def on_any_host(placement: Placement, flag: bool) -> list[bool]:
    return [placement.on_any_host(flag)]
