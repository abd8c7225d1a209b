"""What a table's fit starts from: the recipe's own nets, the caller's, or a Superalgos tree's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mlpfit.base.blocks import blocks_of, mean_of
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Indices
from mlpfit.core.losses import loss_name, parse_loss
from mlpfit.formats.superalgos import Setup
from mlpfit.net import graph
from mlpfit.net.affine import NO_UNITS
from mlpfit.net.head import Head
from mlpfit.net.net import Net
from mlpfit.net.surgery import with_layer_weights
from mlpfit.tabular.columns import wild
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.fitting import drawing
from mlpfit.tabular.fitting.choices import TrainingChoices
from mlpfit.tabular.fitting.ramps import Ramps
from mlpfit.tabular.fitting.settings import UNSEARCHED, Setting
from mlpfit.tabular.fitting.standardizing import (
    ScaledNet,
    Standardizer,
    standardizing,
    to_raw_targets,
    with_class_counts,
)
from mlpfit.training.scaling import JUDGED_ROWS, SOME_SHARE, Spread, has_moved_biases, learn_scaling
from mlpfit.training.sweep import ensemble

_MERGED_RATE = 0.2
"""The `lr_scale` of averaged members. Their layers are wide, and never see a negative input, so a
step at the usual rate would move all their units a long way at once."""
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Start:
    """The nets to train, the rows as they are to see them, and the way to one finished net."""

    training: Problem
    held_out: Problem
    standardizer: Standardizer
    draw: Callable[[Setting, int], Net]
    """A net for a setting and a seed."""
    ramps: Ramps | None = None
    is_drawn: bool = False
    """Whether the recipe has made the net, and not the caller."""
    notes: Sequence[str] = ()

    def net(self, setting: Setting, seed: int) -> Net:
        targets = self.training.targets
        return with_class_counts(self.draw(setting, seed), targets.class_counts, targets.positives)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Those of its nets, whatever the setting and the seed."""
        return tuple(self.draw(UNSEARCHED, 0).sizes)

    def finished(self, members: Sequence[Net]) -> ScaledNet:
        """The mean of some trained nets, which takes the standardized inputs."""
        net = drawing.as_shipped(ensemble.average(members))
        if self.is_drawn:
            net = self._with_unseen_levels_as_average(net)
        if self.ramps:
            slowed = [replace(layer, lr_scale=_MERGED_RATE) for layer in net.layers]
            net = self.ramps.in_front_of(net._replace(layers=slowed))
        return ScaledNet.of(net, self.standardizer, self.training.targets.class_counts)

    def _with_unseen_levels_as_average(self, net: Net) -> Net:
        """Move the mean effect of a column's levels into the bias, which is all that others get."""
        first = net.layers[0]
        if first.kernel_constraint or not (graph.starts_with_affine(net.layers) and self._levels):
            return net
        kernel, bias = (array.astype(float) for array in net.weights[0])
        for features, shares in self._levels:
            mean = shares @ kernel[features] / shares.sum()
            kernel[features] -= mean
            if shares.sum() < 1 - 1e-9:  # The features are centred, and these are their sum.
                bias += (1 - shares.sum()) * mean
        return with_layer_weights(net, 0, kernel, bias)

    @cached_property
    def _levels(self) -> list[tuple[Indices, Doubles]]:
        """For each column whose every level has an input, its features and their shares."""
        source = self.training.encoding.inputs
        if source is None or not any(column.levels for column in source.columns):
            return []
        means, found = mean_of(self.training.x), []
        inputs = np.arange(len(means))
        if self.ramps:
            inputs = np.where(self.ramps.scale, self.ramps.inputs, -1)
        for column, place in zip(source.columns, source.slices, strict=True):
            if column.levels and not (column.rare or column.open):
                own = list(range(place.start, place.start + len(column.levels)))
                if column.flag:
                    own.append(place.stop - 1)
                features = np.flatnonzero(np.isin(inputs, own))
                if len(features):
                    found.append((features, means[inputs[features]]))
        return found


def start(
    origin: Net | Setup | None, training: Problem, held_out: Problem, choices: TrainingChoices
) -> Start:
    """Only the training rows are learnt from."""
    is_poisson = choices.loss is not None and loss_name(parse_loss(choices.loss)) == "poisson"
    if is_poisson:
        _refuse_negative_targets(training, held_out)
    if origin is None:
        return _drawn(training, held_out, choices, is_poisson=is_poisson)
    notes = []
    if isinstance(origin, Setup):  # A tree has its own scalers, and no others.
        net, inputs = origin.net, None
        if origin.scale:
            inputs = learn_scaling(origin.scale, Spread.of_rows(training.x))
        standardizer = Standardizer(inputs, None)
    else:
        training, held_out = wild.with_tame_inputs(training, held_out)
        net, standardizer, is_trained = origin, Standardizer.learn(origin, training), True
        if standardizer.targets is None and not training.targets.classes:
            notes.append(_RAW_TARGETS)
        if _looks_new(origin):
            is_trained = _predicts_something(origin, training)
            notes.append(_TAKEN_AS_TRAINED if is_trained else _TAKEN_AS_NEW)
        if is_trained:
            standardizer, net = standardizer.adopt(net)
    net = drawing.with_dropout(net, choices.dropout)
    return Start(
        training=training,
        held_out=held_out,
        standardizer=standardizer,
        draw=lambda setting, seed: net,
        notes=notes,
    )


def _drawn(
    training: Problem, held_out: Problem, choices: TrainingChoices, *, is_poisson: bool
) -> Start:
    hidden = drawing.MEMBER if choices.hidden is None else drawing.listed(choices.hidden)
    ramps = Ramps.learn(training.x) if choices.hidden is None else None
    if ramps is None:
        training, held_out = wild.with_tame_inputs(training, held_out)
    inputs = ramps.scaling if ramps else standardizing(training.x)
    if training.targets.classes:
        targets, rows = None, len(training)
        last_bias = np.log(mean_of(training.y, training.weights) + 0.5 / rows)
    else:
        targets = to_raw_targets(training.y, are_counts=is_poisson)
        last_bias = np.zeros(training.y.shape[1])

    def draw(setting: Setting, seed: int) -> Net:
        width = ramps.width if ramps else training.x.shape[1]
        net = drawing.draw(width, hidden, last_bias, setting.dropout, seed)
        net = drawing.with_dropout(net, choices.dropout)
        return drawing.with_gains(net, ramps.gains(setting.ramp_gain)) if ramps else net

    return Start(
        training=training,
        held_out=held_out,
        standardizer=Standardizer(inputs, targets, has_softplus=is_poisson and bool(targets)),
        draw=draw,
        ramps=ramps,
        is_drawn=True,
    )


def _refuse_negative_targets(*problems: Problem) -> None:
    for problem in filter(len, problems):
        least = np.min([block.min(0) for block in blocks_of(problem.y)], axis=0)
        if least.min() < 0:
            name = quote(problem.targets.names[least.argmin()])
            raise InputError(f"The Poisson loss is for counts, but {name} has {least.min():g}.")


def may_have_seen(net: Net, problem: Problem) -> bool:
    """Whether the net may have been trained on these rows, so that they cannot test it."""
    return has_moved_biases(net) or _predicts_something(net, problem)


def _looks_new(net: Net) -> bool:
    """Whether the net may be as it was drawn, and so suit standardized numbers as it is."""
    has_frozen_layer = not all(layer.trainable for layer in net.layers)
    encoding = net._encoding
    has_been_scaled = encoding.scaling is not None or encoding.units != NO_UNITS
    return not (has_frozen_layer or has_moved_biases(net) or has_been_scaled)


def _predicts_something(net: Net, problem: Problem) -> bool:
    rows = np.arange(0, len(problem), len(problem) // JUDGED_ROWS + 1)
    head = Head.of(net.layers, problem.targets)
    with np.errstate(all="ignore"):  # A new net may overflow on raw inputs.
        out = net._predict_in_doubles(problem.x[rows])
        return head.share_explained(out, problem.y[rows][:, -head.outputs :]) > SOME_SHARE
