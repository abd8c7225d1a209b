"""Giving an imported classifier the labels that it had."""

from collections.abc import Sequence
from dataclasses import replace

from mlpfit.base.errors import quote, warn
from mlpfit.encoding.columns import Target, Targets
from mlpfit.encoding.encoding import UNNAMED_TARGET
from mlpfit.encoding.stored import storable_labels
from mlpfit.net.net import Net, encoding_of, with_encoding


def with_classes(net: Net, classes: Sequence[object]) -> Net:
    """The net has an output for each class, or one for the second of two."""
    labels = storable_labels(classes)
    if labels is None:
        warn(
            f"A net cannot hold the classes {quote(list(classes))}, or tell them apart. It calls "
            "them 0, 1, 2 and so on, in that order."
        )
        labels = tuple(range(len(classes)))
    targets = Targets((Target(UNNAMED_TARGET, labels),))
    return with_encoding(net, replace(encoding_of(net), outputs=targets))
