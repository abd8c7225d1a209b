"""Giving an imported classifier the labels that it had."""

from collections.abc import Sequence
from dataclasses import replace

from mlpfit.base.errors import quote, warn
from mlpfit.net.names import UNNAMED_TARGET, Names, Target, storable_labels
from mlpfit.net.net import Net


def with_classes(net: Net, classes: Sequence[object]) -> Net:
    """The net has an output for each class, or one for the second of two."""
    labels = storable_labels(classes)
    if labels is None:
        warn(
            f"A net cannot hold the classes {quote(list(classes))}, or tell them apart. It calls "
            "them 0, 1, 2 and so on, in that order."
        )
        labels = tuple(range(len(classes)))
    targets = Names((Target(UNNAMED_TARGET, labels),))
    return net._replace(encoding=replace(net._encoding, outputs=targets))
