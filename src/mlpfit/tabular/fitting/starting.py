"""What a fit starts from: the recipe's own net, the caller's, or a Superalgos tree's.

Each comes with the scalings that it is trained under, which are learnt from the training rows.
"""

from dataclasses import replace

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray
from mlpfit.core.losses import loss_name, outputs_a_target, parse_loss
from mlpfit.net import graph
from mlpfit.net.affine import NO_UNITS, Scaling, fold
from mlpfit.net.dense import Dense, is_free
from mlpfit.net.folding import can_be_rescaled, rescaled
from mlpfit.net.head import Head
from mlpfit.net.init import init
from mlpfit.net.net import Net
from mlpfit.net.surgery import with_hidden_dropout, with_layer_weights
from mlpfit.tabular.blocks import Matrix, blocks_of, mean_of
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.fitting import outliers
from mlpfit.tabular.fitting.fit import Fit, with_class_counts
from mlpfit.tabular.fitting.ramps import Ramps
from mlpfit.tabular.fitting.settings import (
    MEMBER_LAYERS,
    SMOOTH_LAYERS,
    UNSEARCHED,
    Options,
    Setting,
    batch_size_for,
)
from mlpfit.training import runner
from mlpfit.training.scaling import (
    JUDGED_ROWS,
    SOME_SHARE,
    Spread,
    has_moved_biases,
    learn_scaling,
    standard,
)

_WIDE_UNITS = 48
"""A narrower layer gets no dropout, unless the caller asks for some."""
_NO_DROPOUT = 1e-30
"""This rate drops nothing, but lets a layer share its compiled code with those of other rates."""
_LEAST_MEAN_COUNT = 1e-6
_TAKEN_AS_TRAINED = (
    "The net looks untrained, but predicts better than the mean, so it is continued."
)
_TAKEN_AS_NEW = (
    "The net predicts hardly better than the mean and its biases show no training, so it is taken "
    "as untrained: its weights start out on standardized numbers."
)
_RAW_TARGETS = (
    "The last layer cannot undo a scaling, so the targets are fitted in their own units. Unless "
    "they are near 1 in size, end in a plain linear layer."
)


def start(
    net: Net | None, training: TableData, held_out: TableData, options: Options
) -> tuple[Fit, TableData, TableData, list[str]]:
    """The untrained fit, the training and held-out rows as it is to see them, and any warnings."""
    if outputs_a_target(parse_loss(options.get("loss", "mse"))) > 1:
        raise InputError(
            "This loss has several outputs for each target, but a table's net has one. Use "
            "predict_interval, or fit arrays with a Trainer."
        )
    for data in filter(len, (training, held_out)) if are_counts(options) else ():
        least = np.min([block.min(0) for block in blocks_of(data.y)], axis=0)
        if least.min() < 0:
            name = quote(data.targets.names[least.argmin()])
            raise InputError(f"The Poisson loss is for counts, but {name} has {least.min():g}.")

    # Ramps clip their own inputs, and a Superalgos tree is trained with only its own scalers.
    ramps = Ramps.learn(training.x) if is_default_net(net, options) else None
    is_tree, warnings = "scale" in options, list[str]()
    if not (ramps or is_tree):
        training, held_out, warnings = outliers.winsorized(training, held_out)

    if net is None:
        fit = _of_own_net(training, ramps, options)
    elif is_tree:
        scalers = options["scale"]
        x_scaling = learn_scaling(scalers, _spread(training.x)) if scalers else None
        fit = Fit(net, training.encoding, x_scaling, y_scaling=None)
    else:
        fit = _of_callers_net(net, training)
    targets, first = training.targets, _with_dropout(fit.net, options)
    first = with_class_counts(first, targets.class_counts, targets.positives)
    return replace(fit, net=first, notes=[*fit.notes, *warnings]), training, held_out, warnings


def are_counts(options: Options) -> bool:
    return "loss" in options and loss_name(parse_loss(options["loss"])) == "poisson"


def has_line_search(options: Options) -> bool:
    """Whether the optimizer takes all the rows in each batch, and needs a smooth loss."""
    return "optimizer" in options and runner.searches_line(options["optimizer"])


def batch_size(options: Options, rows: int) -> int:
    usual = rows if has_line_search(options) else batch_size_for(rows)
    return int(options.get("batch_size", usual))


def is_default_net(net: Net | None, options: Options) -> bool:
    """Whether the net is to be a blend of members and a line, and not a single one."""
    return net is None and "hidden" not in options and not has_line_search(options)


# The recipe's own nets


def _of_own_net(training: TableData, ramps: Ramps | None, options: Options) -> Fit:
    x_scaling = ramps.scaling if ramps else _to_standard_inputs(training.x)
    if training.targets.classes:
        y_scaling = None
        last_bias = np.log(mean_of(training.y, training.weights) + 0.5 / len(training))
    else:
        y_scaling = to_raw_targets(training.y, are_counts=are_counts(options))
        last_bias = np.zeros(training.y.shape[1])
    inputs = ramps.width if ramps else training.x.shape[1]
    net = draw(inputs, last_bias, ramps, options, UNSEARCHED, options["seed"])
    has_softplus = are_counts(options) and y_scaling is not None
    return Fit(net, training.encoding, x_scaling, y_scaling, has_softplus, ramps)


def draw(
    inputs: int,
    last_bias: AnyArray,
    ramps: Ramps | None,
    options: Options,
    setting: Setting,
    seed: int,
) -> Net:
    """A new net. Its last kernel is zero, so it starts by predicting the mean.

    The recipe's initializers are used for the draw only, so that a file need not list them.
    """
    layers, drawn, is_smooth = [], [], has_line_search(options)
    for entry in options.get("hidden", SMOOTH_LAYERS if is_smooth else MEMBER_LAYERS):
        if isinstance(entry, Dense):
            layers.append(entry)
            drawn.append(entry)
        elif is_smooth:  # A line search stalls at a relu's kinks, and under dropout.
            layers.append(Dense(entry, "tanh"))
            drawn.append(Dense(entry, "tanh"))
        else:
            rate = (setting.dropout or _NO_DROPOUT) if entry >= _WIDE_UNITS else 0
            layers.append(Dense(entry, "relu", dropout=rate))
            drawn.append(Dense(entry, "relu", kernel_initializer="he_normal"))
    last = Dense(len(last_bias))
    weights = init([inputs, *drawn, replace(last, kernel_initializer="zeros")], seed=seed).weights
    net = Net([*layers, last], [*weights[:-1], (weights[-1].kernel, last_bias)])
    if ramps:
        # The size of each row of the first kernel is its gain, which `drawn_gains` reads back.
        kernel, bias = net.weights[0]
        sizes = np.sqrt(np.square(kernel, dtype=float).mean(1) / 2)
        gains = ramps.gains(setting.ramp_gain)
        net = with_layer_weights(net, 0, kernel * (gains / sizes)[:, None], bias)
    return _with_dropout(net, options)


def _with_dropout(net: Net, options: Options) -> Net:
    """The net with the caller's rate, if there is one, in every hidden layer that is trained."""
    if "dropout" not in options:
        return net
    return with_hidden_dropout(net, options["dropout"] or _NO_DROPOUT)


def without_idle_dropout(net: Net) -> Net:
    """The net with a rate of 0 in place of those that drop nothing."""
    layers = [replace(one, dropout=0) if one.dropout == _NO_DROPOUT else one for one in net.layers]
    return net._replace(layers=layers)


# The caller's net


def _of_callers_net(net: Net, training: TableData) -> Fit:
    """An untrained net suits standardized numbers as it is. A trained one keeps its function."""
    x_scaling, y_scaling, notes = _to_standard_inputs(training.x), None, []
    if not training.targets.classes:
        if graph.ends_with_affine(net.layers) and is_free(net.layers[-1]):
            y_scaling = to_raw_targets(training.y)
        else:
            notes.append(_RAW_TARGETS)

    has_frozen_layer = not all(layer.trainable for layer in net.layers)
    has_been_scaled = net._encoding.scaling is not None or net._encoding.units != NO_UNITS
    if not (has_frozen_layer or has_been_scaled or has_moved_biases(net)):
        if not _predicts_something(net, training):
            return Fit(net, training.encoding, x_scaling, y_scaling, notes=[*notes, _TAKEN_AS_NEW])
        notes.append(_TAKEN_AS_TRAINED)

    if can_be_rescaled(net):
        net = rescaled(net, x_scaling)
    if y_scaling:
        y_scaling = y_scaling.keeping_constants()
        net = with_layer_weights(net, -1, *fold(*net.weights[-1], after=y_scaling.inverse()))
    return Fit(net, training.encoding, net._encoding.scaling, y_scaling, notes=notes)


def may_have_seen(net: Net, data: TableData) -> bool:
    """Whether the net may have been trained on these rows, so that they cannot test it."""
    return has_moved_biases(net) or _predicts_something(net, data)


def _predicts_something(net: Net, data: TableData) -> bool:
    rows = np.arange(0, len(data), len(data) // JUDGED_ROWS + 1)
    head = Head.of(net.layers, data.targets)
    with np.errstate(all="ignore"):  # A new net may overflow on raw inputs.
        out = net._predict_in_doubles(data.x[rows])
        return head.share_explained(out, data.y[rows][:, -head.outputs :]) > SOME_SHARE


# Scalings


def _to_standard_inputs(x: Matrix) -> Scaling:
    """The standard scaling. It would blow a rare flag up, so a 0/1 column is only centred."""
    offset, scale = standard(_spread(x))
    is_flag = np.ones(len(scale), bool)
    for block in blocks_of(x):
        is_flag &= ((block == 0) | (block == 1)).all(0)
        if not is_flag.any():
            break
    return Scaling(offset, np.where(is_flag & (scale > 0), 1, scale))


def to_raw_targets(y: Matrix, *, are_counts: bool = False) -> Scaling:
    """From a net's standardized outputs to these targets, or for counts to a softplus's inputs.

    A target that never varied has a scale of 0, and so is always predicted to be its mean.
    """
    spread = _spread(y)
    if not are_counts:
        return Scaling(scale=spread.deviation, shift=spread.mean)
    mean = np.maximum(spread.mean, _LEAST_MEAN_COUNT)
    # Below 1 a softplus is an exponential, so a step of 1 suits however small the counts are.
    return Scaling(scale=np.maximum(spread.deviation, 1), shift=mean + np.log(-np.expm1(-mean)))


def _spread(matrix: Matrix) -> Spread:
    return Spread.measure(lambda: blocks_of(matrix))
