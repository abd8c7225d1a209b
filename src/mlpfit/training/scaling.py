"""The option `scale`: measuring the inputs, and what that makes of a new net or a trained one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mlpfit.base.arrays import PROBABILITY
from mlpfit.base.checks import Spec, Vocabulary, finite, spec_to_json
from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.types import AnyArray, Doubles, Json
from mlpfit.net.affine import Scaling, reciprocal
from mlpfit.net.folding import can_be_rescaled, rescaled
from mlpfit.net.initializers import constant_of
from mlpfit.net.net import Net
from mlpfit.training.options import Scalers

if TYPE_CHECKING:
    from mlpfit.training.feed.source import DataSource

JUDGED_ROWS = 4096
"""The most rows on which a net is tried, to tell whether it has been trained."""
SOME_SHARE = 0.1
"""A net that explains more of the targets' variance has something to lose."""
_GREAT_SHARE = 0.9
"""A net with freshly drawn weights does not explain so much of that variance by luck."""


class Spread(NamedTuple):
    """The mean, standard deviation and range of each column."""

    mean: Doubles
    deviation: Doubles
    """Exactly 0 for a column that never varies."""
    low: Doubles
    high: Doubles

    @classmethod
    def measure(cls, blocks: Callable[[], Iterable[Doubles]]) -> "Spread":
        """`blocks()` gives the rows in pieces, so that a file is never in memory whole."""
        rows, sums, lows, highs = 0, [], [], []
        for block in blocks():
            rows += len(block)
            sums.append(block.sum(0, np.float64))
            lows.append(block.min(0))
            highs.append(block.max(0))
        mean = np.sum(sums, 0) / rows
        low, high = np.min(lows, 0), np.max(highs, 0)
        squares = sum(np.square(block - mean).sum(0) for block in blocks())
        return cls(mean, np.where(low < high, np.sqrt(squares / rows), 0), low, high)

    def of_column(self, index: int) -> "Spread":
        return Spread(*(figures[index] for figures in self))


def parse_scalers(scalers: Scalers, width: int) -> tuple[Spec | None, ...]:
    """The scaler of each input."""
    each = [scalers] * width if isinstance(scalers, str | Mapping) else scalers
    if not isinstance(each, list | tuple) or len(each) != width:
        raise InputError(
            f"scale is {quote(scalers)}, but must be 'standard', 'min_max', or a list with one "
            f"of them or None for each of the {width} inputs."
        )
    return tuple(None if scaler is None else SCALERS.parse(scaler, "scale") for scaler in each)


def standard(spread: Spread) -> tuple[Doubles, Doubles]:
    """The offset and scale that give a mean of 0 and a deviation of 1."""
    return spread.mean, reciprocal(spread.deviation)


def min_max(
    spread: Spread, *, minimum: float = 0.0, maximum: float = 1.0
) -> tuple[Doubles, Doubles]:
    """The offset and scale that give this range."""
    if minimum >= maximum:
        raise InputError(f"scale.minimum is {minimum}, but must be below maximum, {maximum}.")
    span = (spread.high - spread.low) / (maximum - minimum)
    return spread.low - minimum * span, reciprocal(span)


SCALERS = Vocabulary(
    {"standard": standard, "min_max": min_max}, checks={"minimum": finite, "maximum": finite}
)


def learn_scaling(scalers: Scalers, spread: Spread) -> Scaling:
    """What the caller's choice of scalers makes of inputs with this spread."""
    width = len(spread.mean)
    offset, scale = np.zeros(width), np.ones(width)
    for i, scaler in enumerate(parse_scalers(scalers, width)):
        if scaler is not None:
            offset[i], scale[i] = SCALERS.bind(scaler)(spread.of_column(i))
    return Scaling(offset, scale)


@dataclass(frozen=True)
class Measurement:
    """The scalers that a fit asks for, and what they make of its training rows."""

    scalers: tuple[Spec | None, ...]
    scaling: Scaling

    @classmethod
    def of(cls, scale: Scalers, source: "DataSource", fold: int) -> "Measurement":
        x = source.schema.inputs_to_scale(source.given)
        training = source.training(fold, source.schema.encoding.scaling)
        scalers = parse_scalers(scale, x.shape[1])
        times: AnyArray = training.counting()
        if not (isinstance(training.rows, range) and training.rows.start == 0):
            times = np.bincount(np.asarray(training.rows)[times])  # A fold may repeat a row.
        if not times.any():
            raise InputError("scale has no rows to measure, as all have a weight of 0.")
        spread = Spread.measure(lambda: x.repeated(times))
        return cls(scalers, learn_scaling(scalers, spread))

    def to_json(self) -> dict[str, Json]:
        scalers = list(map(spec_to_json, self.scalers))
        return {"scalers": scalers, **self.scaling.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Json]) -> "Measurement":
        scaling = Scaling(stored["offset"], stored["scale"])
        return cls(parse_scalers(stored["scalers"], len(scaling.offset)), scaling)


def scaled(
    net: Net,
    asked: Measurement,
    source: "DataSource",
    fold: int,
    earlier: Measurement | None = None,
    updates: int = 0,
) -> Net:
    """The net that the fit starts from. If it has learnt anything, it keeps its function.

    `earlier` is what this trainer last applied, and `updates` the number that it has made.
    """
    encoding = net._encoding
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
    share = 1.0 if updates or encoding.units.inputs else _share_explained(net, source, fold)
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
    return net._replace(encoding=replace(encoding, scaling=asked.scaling))


def has_moved_biases(net: Net) -> bool:
    """Whether any bias has left the value that it starts with. Of random ones, nothing is known."""
    starts = (constant_of(layer.bias_initializer) for layer in net.layers)
    return any(
        layer.use_bias and start is not None and (bias != np.float32(start)).any()
        for layer, start, (_, bias) in zip(net.layers, starts, net.weights, strict=True)
    )


def _with_same_function(net: Net, scaling: Scaling) -> Net:
    if not can_be_rescaled(net):
        raise InputError(
            "scale would change what this trained net computes, as layers[0] cannot make up for "
            "it: that takes a trainable layer with a bias, no bound, no pre_norm and no link."
        )
    return rescaled(net, scaling)


def _share_explained(net: Net, source: "DataSource", fold: int) -> float:
    training = source.training(fold, source.schema.encoding.scaling)
    rows = np.asarray(training.rows)[training.counting()]
    rows = rows[:: len(rows) // JUDGED_ROWS + 1]
    fields, head = training.fields, net._head
    with np.errstate(all="ignore"):  # A new net may overflow on raw inputs.
        out, y = net._forward.run(net.weights, fields["x"].rows(rows)), fields["y"].rows(rows)
        has_indices = y.dtype.kind == "i"
        if "action" in fields:
            out = np.take_along_axis(out, fields["action"].rows(rows)[:, None], axis=1)
            head = head.of_one_output()
        if has_indices:
            y = y == np.arange(head.outputs)
        if has_indices or source.schema.intake("y", y.dtype).rule is PROBABILITY:
            head = head.read_with("softmax" if (y.sum(1) == 1).all() else "sigmoid")
        return head.share_explained(out, y)
