"""What the pilots and members of one fit share: its rows, its folds, its line and its runner.

Each pilot and member is a net, arrays and the options of `Trainer` and `Trainer.fit`, which a
`Runner` trains side by side.
"""

import math
import time
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mlpfit.base.errors import warn
from mlpfit.base.types import Doubles
from mlpfit.core.objectives import RawTargets
from mlpfit.net.net import Net
from mlpfit.tabular.columns import splitting
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.columns.splitting import EncodedSplit
from mlpfit.tabular.fitting import linear, settings, starting
from mlpfit.tabular.fitting.fit import class_weights, some_rows, weights_of
from mlpfit.tabular.fitting.merging import Trained
from mlpfit.tabular.fitting.optimizing import has_usual_loss, trainer_options
from mlpfit.tabular.fitting.rows import Fold, Rows
from mlpfit.tabular.fitting.settings import MOST_MEMBERS, SETTINGS, Method, Options
from mlpfit.training.devices import running
from mlpfit.training.feed.schedule import flops_a_step
from mlpfit.training.member import Member
from mlpfit.training.runner import Runner

Value = TypeVar("Value")
SEARCH_SHARE = 0.4
"""The share of a caller's `timeout` that the line and the pilots may take."""
_LINE_SEARCH_EPOCHS = 2000


class Trainee(NamedTuple):
    """A pilot or a member, from before it is trained."""

    member: Member
    method: Method
    fold: Fold

    def with_line(self, net: Net) -> Trained:
        """`net` is what training has made of it so far."""
        return Trained(net, self.fold.training.line_for(self.method), self.method)


def finished(trainees: Iterable[Trainee]) -> list[Trained]:
    """Those that have been trained to their end."""
    outcomes = ((own, own.member.outcome()) for own in trainees)
    return [
        own.with_line(outcome.nets)
        for own, outcome in outcomes
        if outcome and outcome.history.stop_reason in ("epochs", "patience")
    ]


class Groundwork:
    """Whatever takes long or much memory is made when it is first needed."""

    def __init__(self, split: EncodedSplit, net: Net | None, options: Options) -> None:
        """`net` is the one to go on from. Without it, the recipe draws its own."""
        started = time.monotonic()
        self._class_weights = class_weights(split.training, options.get("class_weight"))
        self.start, self.training, self.held_out, warnings = starting.start(
            net, split.training, split.held_out, options
        )
        for message in warnings:
            warn(message)
        self.options, self._draws_nets = options, net is None
        self.is_default_net = starting.is_default_net(net, options)
        self.shares_loss_with_line = self.is_default_net and has_usual_loss(self.start, options)
        """Whether the nets have a line, and are trained on the loss that it was fitted to."""

        self._has_line_search = starting.has_line_search(options)
        rows = len(self.training)
        self._batch_size = starting.batch_size(options, rows)
        at_once = MOST_MEMBERS if settings.has_search(net, options) or self.is_default_net else 1
        self.runner = Runner(options.get("devices"), started=started, at_once=at_once)
        self._search_deadline = started + SEARCH_SHARE * options.get("timeout", math.inf)
        folds = settings.pilots_a_method(rows, self.flops(Method(SETTINGS[1], is_from_line=False)))
        self.splits = splitting.pilot_folds(self.training, folds, options["seed"])

    @cached_property
    def linear(self) -> linear.LinearModel:
        start, are_counts = self.start, starting.are_counts(self.options)
        y_scaling = start.y_scaling
        if not (self._draws_nets or self.training.targets.classes):
            y_scaling = starting.to_raw_targets(self.training.y, are_counts=are_counts)
        model = linear.fit(
            self.training,
            self.splits,
            y_scaling=y_scaling,
            are_counts=are_counts,
            row_weights=self.weights_of(self.training),
            reach=start.ramps.reach if start.ramps else None,
            deadline=self._search_deadline,
        )
        return self.agreed(model)

    @cached_property
    def whole(self) -> Fold:
        """All the training rows, and any that are held out of the whole fit."""
        line, reach = (self.linear.line, self.linear.reach) if self.is_default_net else (None, None)

        def rows(data: TableData) -> Rows:
            return Rows(data, self.start.arrays(data, self._class_weights), line, reach)

        training = reach.without_mistakes(self.training) if reach else self.training
        return Fold(rows(training), rows(self.held_out) if len(self.held_out) else None)

    @cached_property
    def folds(self) -> list[Fold]:
        """One for each of the `splits`. None has learnt anything from its held-out targets."""
        whole, folds = self.whole.training, []
        for i, split in enumerate(self.splits):
            data, arrays = splitting.blind_to(whole.data, split), whole.arrays
            if data is not whole.data:
                arrays = self.start.arrays(data, self._class_weights, is_held=False)
            line, reach = None, None
            if self.is_default_net:
                line, reach = self.linear.of_folds[i], self.linear.reach
            parts = (Rows(data.pick(own), some_rows(arrays, own), line, reach) for own in split)
            folds.append(Fold(*parts))
        return folds

    def free_arrays(self) -> None:
        """A later fit needs their memory."""
        for name in "whole", "folds":
            vars(self).pop(name, None)

    def weights_of(self, data: TableData) -> Doubles:
        return weights_of(data, self._class_weights)

    def trainee(self, method: Method, number: int, fold: Fold, **of_fit: Any) -> Trainee:
        """A net to train on this fold. Number 0 has the caller's seed, and others their own."""
        start, options, seed = self.start, self.options, self.options["seed"]
        if number:
            seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        net, setting, last_rate = start.net, method.setting, 1.0
        if self._draws_nets:
            last_bias = net.weights[-1].bias * (not method.is_from_line)
            drawn = starting.draw(net.sizes[0], last_bias, start.ramps, options, setting, seed)
            net = drawn._replace(encoding=net._encoding)
        if self.is_default_net:
            last_rate = settings.LAST_RATE
            # Adam's steps do not shrink with the error, so they would drown a small one.
            if method.is_from_line and self.linear.likelihood.is_squared:
                last_rate *= fold.training.left_by_line()
        raw_targets = None  # With it, metrics and relative losses see the targets' own units.
        if scaling := start.y_scaling:
            raw_targets = RawTargets(scaling.shift, scaling.scale, start.has_softplus)
        rows, batch_size = len(fold.training.data), self._batch_size
        steps = self._steps(method, rows)
        member = self.runner.member(
            net,
            fold.training.arrays_for(method),
            seed=seed,
            raw_targets=raw_targets,
            **trainer_options(start, setting, options, batch_size, steps, last_rate),
            epochs=self.epochs(method, rows),
            batch_size=batch_size,
            shuffle=options.get("shuffle", True),
            **of_fit,
        )
        return Trainee(member, method, fold)

    def epochs(self, method: Method, rows: int) -> int:
        if "epochs" in self.options:
            return self.options["epochs"]
        if self._has_line_search:
            return _LINE_SEARCH_EPOCHS
        return method.setting.epochs_for(rows, self._batch_size)

    def flops(self, method: Method) -> float:
        """The work of training one net on all the training rows."""
        weights = sum(map(math.prod, pairwise(self.start.net.sizes)))
        return self._steps(method, len(self.training)) * flops_a_step(weights, self._batch_size)

    def _steps(self, method: Method, rows: int) -> int:
        return self.epochs(method, rows) * math.ceil(rows / self._batch_size)

    # All hosts must take the same turns.

    def is_out_of_search_time(self) -> bool:
        return self.runner.placement.on_any_host(time.monotonic() >= self._search_deadline)

    def agreed(self, value: Value) -> Value:
        """What the first host has worked out, as another processor may round differently."""
        placement = self.runner.placement
        with running():
            return placement.from_each(value)[0] if placement.spans_hosts else value
