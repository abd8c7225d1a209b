"""The option `scale` of `Trainer.fit`: what it makes of a new net, and of one that has learnt."""

from dataclasses import dataclass, replace

import numpy as np

from mlpfit.base import rules
from mlpfit.base.arrays import is_shards
from mlpfit.base.errors import InputError, warn
from mlpfit.base.types import DataLike, Json
from mlpfit.base.vocabulary import Spec, spec_to_json
from mlpfit.encoding.scaling import Scalers, Scaling, parse_scalers
from mlpfit.encoding.spread import Spread
from mlpfit.net.net import (
    Net,
    apply_layers,
    can_be_rescaled,
    encoding_of,
    has_moved_biases,
    head_of,
    rescaled,
    with_encoding,
)
from mlpfit.training.feed.datasets import Dataset
from mlpfit.training.feed.fields import GivenField
from mlpfit.training.feed.placement import Placement

JUDGED_ROWS = 4096
SOME_SHARE = 0.1
"""A net that explains more of the targets' variance has something to lose."""
_GREAT_SHARE = 0.9
"""One that was just drawn does not explain so much by luck."""


@dataclass(frozen=True)
class Measurement:
    """The scalers that a fit asks for, and what they make of its training rows."""

    scalers: tuple[Spec | None, ...]
    scaling: Scaling

    @classmethod
    def of(cls, scale: Scalers, x: DataLike, training: Dataset, place: Placement) -> "Measurement":
        """`training` is rows of `x`, whose shape is known to be right."""
        given = GivenField.of(x, "x", place, sharded=is_shards(x))
        scalers, counting = parse_scalers(scale, given.shape[1]), training.times_counted()
        if not counting.any():
            raise InputError("scale has no rows to measure, as all have a weight of 0.")
        spread = Spread.measure(lambda: given.chosen_rows(counting))
        return cls(scalers, Scaling.learn(scalers, spread))

    def to_json(self) -> dict[str, Json]:
        scalers = list(map(spec_to_json, self.scalers))
        return {"scalers": scalers, "offset": self.scaling.offset, "scale": self.scaling.scale}

    @classmethod
    def from_json(cls, stored: dict[str, Json]) -> "Measurement":
        scaling = Scaling.of(stored["offset"], stored["scale"])
        return cls(parse_scalers(stored["scalers"], len(scaling.offset)), scaling)


def scaled(
    net: Net, asked: Measurement, earlier: Measurement | None, training: Dataset, *, updates: int
) -> Net:
    """The net that the fit starts from. If it has learnt anything, it keeps its function.

    `earlier` is what this trainer last applied, and `updates` the number that it has made.
    """
    encoding = encoding_of(net)
    if encoding.scaling == asked.scaling or asked == earlier:
        return net
    if encoding.scaling is not None:
        if earlier is not None and earlier.scalers != asked.scalers:
            return _with_same_function(net, asked.scaling)
        warn(
            "scale is not measured again: the net keeps the scaling that it was first fitted with, "
            "which differs from that of these rows. Leave scale out of later fits."
        )
        return net
    share = 1.0 if updates or encoding.units.inputs else _share_explained(net, training)
    is_surely_trained = has_moved_biases(net) or share > _GREAT_SHARE
    if share > SOME_SHARE and (is_surely_trained or can_be_rescaled(net)):
        return _with_same_function(net, asked.scaling)
    if share > SOME_SHARE:
        warn(
            "scale changes what this net computes, as layers[0] cannot make up for it. If the net "
            "has been trained on raw inputs, leave scale out."
        )
    elif is_surely_trained:
        warn(
            "scale changes what this net computes. It has been trained, but does not predict these "
            "targets from the raw inputs, so its weights are taken to be for scaled ones."
        )
    return with_encoding(net, replace(encoding, scaling=asked.scaling))


def _with_same_function(net: Net, scaling: Scaling) -> Net:
    if not can_be_rescaled(net):
        raise InputError(
            "scale would change what this trained net computes, as layers[0] cannot make up for "
            "it: that takes a trainable layer with a bias, no bound, no pre_norm and no link."
        )
    return rescaled(net, scaling)


def _share_explained(net: Net, training: Dataset) -> float:
    rows = np.flatnonzero(training.counting())
    rows = np.asarray(training.pick(rows[:: len(rows) // JUDGED_ROWS + 1]).rows)
    fields, head = training.fields, head_of(net)
    with np.errstate(all="ignore"):  # A new net may overflow on raw inputs.
        out, y = apply_layers(net, fields["x"].rows(rows)), fields["y"].rows(rows)
        has_indices = y.dtype.kind == "i"
        if "action" in fields:
            out = np.take_along_axis(out, fields["action"].rows(rows)[:, None], axis=1)
            head = head.of_one_output()
        if has_indices:
            y = y == np.arange(head.outputs)
        if has_indices or fields["y"].intake.rule is rules.PROBABILITY:
            head = head.read_with("softmax" if (y.sum(1) == 1).all() else "sigmoid")
        return head.share_explained(out, y)
