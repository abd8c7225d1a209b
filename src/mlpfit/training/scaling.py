"""The options `scale` and `scale_targets`: measuring rows, and what that makes of a net."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mlpfit.base.arrays import PROBABILITY, is_shards
from mlpfit.base.checks import Spec, Vocabulary, finite, spec_to_json
from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.types import AnyArray, Doubles, Indices, Json, Mask, PyTree, Rows
from mlpfit.core import losses
from mlpfit.core.objectives import Supervised
from mlpfit.net import graph
from mlpfit.net.affine import Scaling, Units, fold, reciprocal
from mlpfit.net.dense import is_free
from mlpfit.net.folding import can_be_rescaled, rescaled
from mlpfit.net.initializers import constant_of
from mlpfit.net.net import Net
from mlpfit.net.surgery import with_layer_weights
from mlpfit.training.feed.fields import Field
from mlpfit.training.options import Scalers

if TYPE_CHECKING:
    from mlpfit.training.feed.source import DataSource

JUDGED_ROWS = 4096
"""The most rows on which a net is tried, to tell whether it has been trained."""
SOME_SHARE = 0.1
"""A net that explains more of the targets' variance has something to lose."""
_GREAT_SHARE = 0.9
"""A net with freshly drawn weights does not explain so much of that variance by luck."""
_COARSEST_STEP = 0.25
"""The share of a target's deviation by which its float32 values may lie apart without a warning."""
_USUAL_SIZES = 1e-4, 1e4
"""Targets beyond these may be what has kept a net from learning."""
_FEW_ROWS = 256
Change = Callable[[Net], Net]
"""What an option does to a net. A sweep decides that at once, and draws the net again later."""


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


def parse_scalers(scalers: Scalers, width: int, option: str = "scale") -> tuple[Spec | None, ...]:
    """The scaler of each input, or of each target."""
    each = [scalers] * width if isinstance(scalers, str | Mapping) else scalers
    if not isinstance(each, list | tuple) or len(each) != width:
        side = "inputs" if option == "scale" else "targets"
        raise InputError(
            f"{option} is {quote(scalers)}, but must be 'standard', 'min_max', or a list with one "
            f"of them or None for each of the {width} {side}."
        )
    return tuple(None if scaler is None else SCALERS.parse(scaler, option) for scaler in each)


def standard(spread: Spread) -> tuple[Doubles, Doubles]:
    """The offset and scale that give a mean of 0 and a deviation of 1."""
    return spread.mean, reciprocal(spread.deviation)


def min_max(
    spread: Spread, *, minimum: float = 0.0, maximum: float = 1.0
) -> tuple[Doubles, Doubles]:
    """The offset and scale that give this range."""
    if minimum >= maximum:
        raise InputError(
            f"The scaler's minimum is {minimum}, but must be below maximum, {maximum}."
        )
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
        given = source.given["x"]  # With all its digits.
        x = Field.of(given, "x", source.schema.placement, sharded=is_shards(given))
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


def check_has_loss(source: "DataSource") -> None:
    if not isinstance(source.schema.objective, Supervised):
        option = "scale" if source.options.scale is not None else "scale_targets"
        raise InputError(f"{option} is for a net with a loss. An objective scales its own fields.")


def for_inputs(
    net: Net,
    asked: Measurement,
    source: "DataSource",
    fold: int,
    earlier: Measurement | None = None,
    updates: int = 0,
) -> Change:
    """What `scale` does to this net. If that has learnt anything, it keeps its function.

    `earlier` is what this trainer last applied, and `updates` the number that it has made.
    """
    encoding, keeping_function = net._encoding, partial(_with_same_function, scaling=asked.scaling)
    if encoding.scaling == asked.scaling or asked == earlier:
        return _unchanged
    if encoding.scaling is not None:
        if earlier is not None and earlier.scalers != asked.scalers:
            return keeping_function
        warn(
            "scale is not measured again: the net keeps the scaling that it was first fitted with, "
            "which differs from that of these rows. Leave scale out of later fits."
        )
        return _unchanged
    share = 1.0 if updates or encoding.units.inputs else _share_explained(net, source, fold)
    is_surely_trained = has_moved_biases(net) or share > _GREAT_SHARE
    if share > SOME_SHARE and (is_surely_trained or can_be_rescaled(net)):
        return keeping_function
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
    return lambda net: net._replace(encoding=replace(net._encoding, scaling=asked.scaling))


def measure_targets(scalers: Scalers, net: Net, source: "DataSource", fold: int) -> Scaling:
    """From the net's outputs to standardized ones, going by a fold's training rows."""
    if obstacle := _obstacle_to_scaling_targets(net, source):
        raise InputError(f"scale_targets {obstacle}")
    loss = _loss_of(source)
    rows = _rows(source, fold)
    if not len(rows):
        raise InputError("scale_targets has no rows to measure, as all have a weight of 0.")

    def blocks() -> Iterator[Doubles]:
        for start in range(0, len(rows), JUDGED_ROWS):
            yield _targets(source, fold, _as_array(rows[start : start + JUDGED_ROWS])).astype(float)

    spread = Spread.measure(blocks)
    steps = np.spacing(np.abs(spread.mean).astype(np.float32))
    for i in np.flatnonzero((spread.deviation > 0) & (steps > _COARSEST_STEP * spread.deviation)):
        warn(
            f"Target {i} varies by {spread.deviation[i]:.3g} around {spread.mean[i]:.9g}, where "
            f"float32 has steps of {steps[i]:.3g}. For finer predictions, subtract a constant."
        )
    measured = learn_scaling(parse_scalers(scalers, len(spread.mean), "scale_targets"), spread)
    # With `action`, the one column of targets stands for all.
    each = losses.outputs_a_target(loss)
    measured = measured.picked((np.arange(net.sizes[-1] // each) % len(spread.mean)).tolist())
    if losses.loss_name(loss) != "gaussian":
        return Scaling(measured.offset.repeat(each), measured.scale.repeat(each))
    logarithms = -np.log(_as_units(measured).scale)
    return Scaling([*measured.offset, *logarithms], [*measured.scale, *np.ones_like(logarithms)])


def for_targets(
    net: Net, measured: Scaling, source: "DataSource", fold: int, updates: int = 0
) -> Change:
    """What `scale_targets` does to this net. If that has learnt anything, it keeps its function."""
    old = net._encoding.units.outputs
    units = _as_units(measured, old)
    if units == old:
        return _unchanged
    is_new = False
    if not (updates or old):
        # Biases that are still as they began show that a modest fit is luck.
        is_known = any(constant_of(layer.bias_initializer) is not None for layer in net.layers)
        looks_new = is_known and not has_moved_biases(net)
        is_new = not _share_explained(net, source, fold) > (
            _GREAT_SHARE if looks_new else SOME_SHARE
        )
    if is_new and has_moved_biases(net):
        warn(
            "scale_targets changes what this net computes. It has been trained, but does not "
            "predict these targets, so its outputs are taken to be for scaled ones."
        )
    return partial(_with_target_units, units=units, to_raw=measured.inverse() if is_new else None)


def has_unusual_targets(nets: PyTree, source: "DataSource") -> bool:
    """Whether `scale_targets` would be taken, and a target starts out very large or small."""
    if not isinstance(source.schema.objective, Supervised) or nets._encoding.units.outputs:
        return False
    first = source.training(0, source.schema.encoding.scaling).fields["y"].shards[0].array
    if not (isinstance(first, np.ndarray) and len(first)):  # A device would compile to be read.
        return False
    return any(_are_unusual(first[:_FEW_ROWS])) and not _obstacle_to_scaling_targets(nets, source)


def warn_if_not_learnt(net: Net, source: "DataSource") -> None:
    """After a fit, if the net has learnt next to nothing of a target that is of an unusual size."""
    if not len(_rows(source, 0)):
        return
    out, y = _tried(net, source, 0, _FEW_ROWS)
    errors, spread = np.square(out - y, dtype=float), y.var(0, dtype=float)
    is_unexplained = errors.mean(0) > (1 - SOME_SHARE) * spread
    for i in np.flatnonzero(_are_unusual(y) & (spread > 0) & is_unexplained)[:1]:
        warn(
            f"The net predicts target {i} hardly better than a constant would. Its values reach "
            f"{abs(y[:, i]).max():.1g}, so try a new net, with scale_targets='standard' in "
            "Trainer.fit."
        )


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


def _as_units(measured: Scaling, old: Scaling | None = None) -> Scaling:
    """A target that never varies keeps its `old` unit, or else gets one of at most its size, or 1.

    That is a power of 2, which divides exactly. Adam would make whole steps of any rounding error.
    """
    sizes = np.where(measured.offset == 0, 1, np.abs(measured.offset).clip(max=1))
    return measured.keeping_constants(
        old or Scaling(scale=2 ** -np.floor(np.log2(sizes)))
    ).as_units()


def _are_unusual(y: AnyArray) -> Mask:
    (low, high), sizes = _USUAL_SIZES, np.abs(y, dtype=float).max(0).reshape(-1)
    return (sizes > high) | ((sizes < low) & (sizes > 0))


def _unchanged(net: Net) -> Net:
    return net


def _with_target_units(net: Net, units: Scaling, to_raw: Scaling | None) -> Net:
    if to_raw:
        net = with_layer_weights(net, -1, *fold(*net.weights[-1], after=to_raw))
    encoding = net._encoding
    return net._replace(encoding=replace(encoding, units=Units(encoding.units.inputs, units)))


def _obstacle_to_scaling_targets(net: Net, source: "DataSource") -> str | None:
    loss = _loss_of(source)
    if net._encoding.classes or not (callable(loss) or losses.is_for_numbers(loss)):
        return "is for targets that are amounts, but this net or its loss is for classes."
    if not (graph.ends_with_affine(net.layers) and is_free(net.layers[-1])):
        return (
            "needs a last layer that can give raw units: one that is linear and trainable, with a "
            "bias, and with no bound, norm, dropout or link."
        )
    return None


def _loss_of(source: "DataSource") -> losses.Loss:
    assert isinstance(source.schema.objective, Supervised)
    return source.schema.objective.loss


def _rows(source: "DataSource", fold: int) -> Rows:
    """The training rows that count."""
    training = source.training(fold, source.schema.encoding.scaling)
    if "sample_weight" not in training.fields:
        return training.rows
    return _as_array(training.rows)[training.counting()]


def _as_array(rows: Rows) -> Indices:
    """NumPy would read a range number by number."""
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def _targets(source: "DataSource", fold: int, rows: Indices) -> AnyArray:
    """Those of some rows. Of amounts, the net has to learn only what an `offset` leaves."""
    fields = source.training(fold, source.schema.encoding.scaling).fields
    y = fields["y"].rows(rows)
    if "offset" not in fields or losses.link_of(_loss_of(source)):
        return y
    return y - _at_targets(fields["offset"].rows(rows), source, fold, rows)


def _tried(
    net: Net, source: "DataSource", fold: int, most: int = JUDGED_ROWS
) -> tuple[AnyArray, AnyArray]:
    """The net's outputs for up to so many of the training rows, and their targets."""
    every, x = _rows(source, fold), source.training(fold, net._encoding.scaling).fields["x"]
    rows = _as_array(every[:: len(every) // most + 1])
    with np.errstate(all="ignore"):  # A new net may overflow on raw inputs.
        out = net._forward.run(net.weights, x.rows(rows))
    return _at_targets(out, source, fold, rows), _targets(source, fold, rows)


def _at_targets(out: AnyArray, source: "DataSource", fold: int, rows: Indices) -> AnyArray:
    """Of the outputs for some rows, those that are compared with `y`."""
    fields = source.training(fold, source.schema.encoding.scaling).fields
    out = losses.central(_loss_of(source), out)
    if "action" not in fields:
        return out
    return np.take_along_axis(out, fields["action"].rows(rows)[:, None], axis=1)


def _share_explained(net: Net, source: "DataSource", fold: int) -> float:
    (out, y), head = _tried(net, source, fold), net._head
    if "action" in source.given:
        head = head.of_one_output()
    if has_indices := y.dtype.kind == "i":
        y = y == np.arange(head.outputs)
    if has_indices or source.schema.intake("y", y.dtype).rule is PROBABILITY:
        head = head.read_with("softmax" if (y.sum(1) == 1).all() else "sigmoid")
    with np.errstate(all="ignore"):
        return head.share_explained(out, y)
