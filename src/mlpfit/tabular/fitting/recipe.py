"""The recipe: pilot fits choose a setting, members are trained with it, and their mean is the net.

`fit_table`, the estimators and the command line all come here. Each pilot and member is a net,
arrays and the options of `Trainer` and `Trainer.fit`, which a `Runner` trains side by side.
"""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np

from mlpfit.base.errors import InputError, warn
from mlpfit.base.types import Doubles, Indices
from mlpfit.core.objectives import RawTargets
from mlpfit.net import graph
from mlpfit.net.net import Net
from mlpfit.net.surgery import with_layer_weights
from mlpfit.tabular.blocks import mean_of
from mlpfit.tabular.columns import splitting
from mlpfit.tabular.columns.splitting import EncodedSplit
from mlpfit.tabular.fitting import settings, starting
from mlpfit.tabular.fitting.fit import Arrays, Fit, class_weights, some_rows, with_class_counts
from mlpfit.tabular.fitting.optimizing import trainer_options
from mlpfit.tabular.fitting.settings import MOST_MEMBERS, SETTINGS, UNSEARCHED, Options, Setting
from mlpfit.training.feed.schedule import flops_a_step
from mlpfit.training.history import Status
from mlpfit.training.progress import Progress
from mlpfit.training.run import Member
from mlpfit.training.runner import Runner, searches_line
from mlpfit.training.sweep import ensemble

_LINE_SEARCH_EPOCHS = 1000
_SEARCH_SHARE = 0.4
"""The share of a caller's `timeout` that the pilots may take."""
_CLOSE = 0.05
"""A setting whose loss is within this share of the best gets members too."""
_MERGED_RATE = 0.2
"""The `lr_scale` of averaged members. Their layers are wide, and never see a negative input, so a
step at the usual rate would move all their units a long way at once."""


class Recipe:
    """The training of one fit. `run` does it, and `best_so_far` saves what an error cut short."""

    def __init__(self, split: EncodedSplit, net: Net | None, options: Options) -> None:
        """`net` is the one to go on from. Without it, the recipe draws its own."""
        started = time.monotonic()
        self._class_weights = class_weights(split.training, options.get("class_weight"))
        self._start, self._training, self._held_out, warnings = starting.start(
            net, split.training, split.held_out, options
        )
        for message in warnings:
            warn(message)
        self._options, self._draws_nets = options, net is None

        optimizer = options.get("optimizer")
        self._searches_line = optimizer is not None and searches_line(optimizer, self._start.net)
        self._has_pilots = net is None and "epochs" not in options and optimizer is None
        self._averages = net is None and "hidden" not in options and not self._searches_line
        rows = len(self._training)
        usual = rows if self._searches_line else settings.batch_size_for(rows)
        self._batch_size: int = options.get("batch_size", usual)
        at_once = MOST_MEMBERS if self._has_pilots or self._averages else 1
        self._runner = Runner(options.get("devices"), started=started, led=True, at_once=at_once)
        self._search_deadline = started + _SEARCH_SHARE * options.get("timeout", math.inf)

        # What `best_so_far` chooses from.
        self._best_scored: tuple[float, Net | None] = math.inf, None
        self._running_pilots: list[Member] = []
        self._members: list[Member] = []
        self._kept_pilots: list[Net] = []
        self._result: Fit | None = None

    def run(self, *, is_rehearsal: bool = False) -> Fit:
        """Choose a setting, train the members, and average them.

        A rehearsal is scored in place of a fit to all rows. So, like that fit, it keeps its last
        epoch, unless the caller gives `patience`.
        """
        start, options = self._start, self._options
        if "patience" in options and not len(self._held_out):
            raise InputError("patience watches held-out rows, but there are none.")
        training = start.arrays(self._training, self._class_weights)
        held_out = None
        if len(self._held_out):
            held_out = start.arrays(self._held_out, self._class_weights)

        chosen, pilots = self._search(training, held_out) if self._has_pilots else ([], [])
        # A length that pilots have chosen is better than what a few held-out rows would say.
        keeps_best_epoch = not (chosen or is_rehearsal) or "patience" in options
        each, count = chosen or [UNSEARCHED], 1
        if self._averages:
            if self._training.times is None:  # Pilots on folds in time lack the latest rows.
                self._kept_pilots = pilots
            rows, flops = len(self._training), self._flops(each[0])
            count = settings.new_members(rows, flops, len(self._kept_pilots))

        for number in range(count):
            setting = each[number % len(each)]
            watching = self._watching(setting, number, held_out, keeps_best_epoch=keeps_best_epoch)
            self._members.append(self._member(setting, number, training, **watching))
        self._runner.train(self._members)
        for member in self._members:
            member.raise_if_diverged()

        first = self._members[0].outcome()
        assert first is not None
        nets = [first.nets]
        if first.history.stop_reason != "callback":
            nets = [*nets, *_finished(self._members[1:]), *self._kept_pilots][:MOST_MEMBERS]
        self._result = replace(
            self._mean_of(nets),
            notes=[*start.notes, *_notes(chosen, len(nets), options)],
            history=first.history,
            is_from_best_epoch=keeps_best_epoch,
        )
        self._members = []  # They hold the arrays, whose memory a later fit needs.
        return self._result

    # The search

    def _search(self, training: Arrays, held_out: Arrays | None) -> tuple[list[Setting], list[Net]]:
        """The best setting and any close second, with the nets of their pilots.

        Two settings are tried on folds of the training rows, and then the neighbours of the best,
        for as long as that is worth the work. None is found if the rows are too few to tell.
        """
        if self._is_out_of_search_time():
            return [], []
        rows = len(self._training)
        untried = list(settings.first_settings(rows))
        wanted = settings.pilots_a_setting(rows, self._flops(SETTINGS[untried[-1]]))
        splits = splitting.pilot_folds(self._training, wanted, self._options["seed"])
        folds = [(some_rows(training, own), some_rows(training, other)) for own, other in splits]
        losses: dict[int, float] = {}
        nets: dict[int, list[Net]] = {}
        with closing(Progress(self._options.get("progress"))) as progress:
            while folds and untried and not self._is_out_of_search_time():
                for level, results in self._try(untried, folds, held_out).items():
                    losses[level] = fmean(loss for loss, _ in results)
                    nets[level] = [net for _, net in results if net is not None]
                best = min(losses, key=losses.__getitem__)
                neighbours = (i for i in (best + 1, best - 1) if 0 <= i < len(SETTINGS))
                untried = [level for level in neighbours if level not in losses]
                work = len(folds) * sum(self._flops(SETTINGS[level]) for level in losses)
                if not settings.is_worth_more(sorted(losses.values()), work):
                    untried = []
                if progress.is_due(last=not untried):
                    where = f"{len(losses)} settings tried  val_loss {losses[best]:.4g}"
                    share = len(losses) / len(SETTINGS) if untried else 1
                    progress.show(share, where, None, last=not untried)

        # A pilot that diverged or ran out of time says nothing about its setting.
        whole = [i for i in losses if len(nets[i]) == len(folds) and math.isfinite(losses[i])]
        top = sorted((losses[level], level) for level in whole)[:2]
        chosen = [level for loss, level in top if loss - top[0][0] <= _CLOSE * abs(top[0][0])]
        return [SETTINGS[level] for level in chosen], [net for i in chosen for net in nets[i]]

    def _try(
        self, levels: list[int], folds: list[tuple[Arrays, Arrays]], held_out: Arrays | None
    ) -> dict[int, list[tuple[float, Net | None]]]:
        """Train a pilot on each fold for each of these places in `SETTINGS`.

        Each gives its loss on the fold's other rows, and its net if it was trained to the end.
        """
        timeout = self._options.get("timeout")
        quiet = {"timeout": timeout and _SEARCH_SHARE * timeout, "progress": False}
        # Settings get the same seed for a fold, which takes some noise out of their difference.
        pilots = {
            (level, i): self._member(SETTINGS[level], MOST_MEMBERS + i, own, **quiet)
            for level in levels
            for i, (own, _) in enumerate(folds)
        }
        self._running_pilots = list(pilots.values())
        self._runner.train(self._running_pilots)

        results: dict[int, list[tuple[float, Net | None]]] = {level: [] for level in levels}
        for (level, i), pilot in pilots.items():
            outcome = pilot.outcome()
            if outcome is None or outcome.divergence:
                results[level].append((math.inf, None))
                continue
            loss = self._runner.evaluate(pilot, folds[i][1])["loss"]
            # Only the held-out rows can compare it with a pilot of another fold, or with a member.
            comparable = self._runner.evaluate(pilot, held_out)["loss"] if held_out else loss
            self._offer(comparable, outcome.nets)
            net = outcome.nets if outcome.history.stop_reason == "epochs" else None
            results[level].append((loss if math.isfinite(loss) else math.inf, net))
        self._running_pilots = []
        return results

    def _is_out_of_search_time(self) -> bool:
        """Whether the deadline has passed on any host, so that all hosts take the same turn."""
        return self._runner.placement.on_any_host(time.monotonic() >= self._search_deadline)

    # One pilot or member

    def _member(self, setting: Setting, number: int, arrays: Arrays, **of_fit: Any) -> Member:
        """A net to train on these arrays. Number 0 has the caller's seed, and others their own."""
        start, options, seed = self._start, self._options, self._options["seed"]
        if number:
            seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        if self._searches_line:  # A line search needs the same loss each time that it looks.
            setting = setting._replace(dropout=0)
        net = start.net
        if self._draws_nets:
            inputs, last_bias = net.sizes[0], net.weights[-1].bias
            drawn = starting.draw(inputs, last_bias, start.ramps, options, setting, seed)
            net = drawn._replace(encoding=net._encoding)
        raw_targets = None  # With it, metrics and relative losses see the targets' own units.
        if scaling := start.y_scaling:
            raw_targets = RawTargets(scaling.shift, scaling.scale, start.has_softplus)
        rows = len(arrays["y"])
        steps = self._steps(setting, rows)
        return self._runner.member(
            net,
            arrays,
            seed=seed,
            raw_targets=raw_targets,
            **trainer_options(start, setting, options, batch_size=self._batch_size, steps=steps),
            epochs=self._epochs(setting, rows),
            batch_size=self._batch_size,
            shuffle=options.get("shuffle", True),
            **of_fit,
        )

    def _watching(
        self, setting: Setting, number: int, held_out: Arrays | None, *, keeps_best_epoch: bool
    ) -> dict[str, Any]:
        """How a member is validated and stopped. Only member 0 calls back and logs."""
        options, patience = self._options, self._options.get("patience")
        if patience is None and held_out and keeps_best_epoch:
            patience = self._epochs(setting, len(self._training))  # It never runs out.
        stopping = {"patience": patience, "timeout": options.get("timeout")}
        if number:
            validation = None if patience is None else held_out
            return stopping | {"validation_data": validation, "progress": False}
        return stopping | {
            "validation_data": held_out,
            # A run that validates pauses after each epoch anyway.
            "callback": self._after_epoch if held_out or "callback" in options else None,
            "log": options.get("log", False),
            "progress": options.get("progress"),
        }

    def _after_epoch(self, status: Status) -> object:
        self._offer(status.figures.get("val_loss", math.inf), status.net)
        callback = self._options.get("callback")
        return callback and callback(replace(status, net=self._mean_of([status.net]).raw_net))

    def _epochs(self, setting: Setting, rows: int) -> int:
        if "epochs" in self._options:
            return self._options["epochs"]
        if self._searches_line:
            return _LINE_SEARCH_EPOCHS
        return setting.epochs_for(rows, self._batch_size)

    def _steps(self, setting: Setting, rows: int) -> int:
        return self._epochs(setting, rows) * math.ceil(rows / self._batch_size)

    def _flops(self, setting: Setting) -> float:
        """The work of training one net on all the training rows."""
        weights = sum(map(math.prod, pairwise(self._start.net.sizes)))
        return self._steps(setting, len(self._training)) * flops_a_step(weights, self._batch_size)

    # From trained nets to one

    def _mean_of(self, nets: Sequence[Net]) -> Fit:
        """The fit whose net is the mean of these, with any ramps as its first layers."""
        net, ramps = starting.without_idle_dropout(ensemble.average(nets)), self._start.ramps
        is_adjustable = graph.starts_with_affine(net.layers) and not net.layers[0].kernel_constraint
        if self._draws_nets and is_adjustable and self._level_shares:
            # An unseen level has no input, and so gets only the bias. Once the mean effect of a
            # column's levels has moved there, it acts as the average level.
            kernel, bias = (array.astype(float) for array in net.weights[0])
            for features, shares in self._level_shares:
                mean = shares @ kernel[features] / shares.sum()
                kernel[features] -= mean
                # The features are centred, so their sum is 1 less the sum of their shares.
                if shares.sum() < 1 - 1e-9:
                    bias += (1 - shares.sum()) * mean
            net = with_layer_weights(net, 0, kernel, bias)
        if ramps:
            slowed = [replace(layer, lr_scale=_MERGED_RATE) for layer in net.layers]
            net = ramps.in_front_of(net._replace(layers=slowed))
        net = with_class_counts(net, self._training.targets.class_counts)
        return replace(self._start, net=net, ramps=None)

    @cached_property
    def _level_shares(self) -> list[tuple[Indices, Doubles]]:
        """For each column whose every level has an input: its features, and their share of rows."""
        columns, ramps = self._training.encoding.inputs, self._start.ramps
        if columns is None or not any(column.levels for column in columns.columns):
            return []
        means, found = mean_of(self._training.x), []
        inputs = np.where(ramps.scale, ramps.inputs, -1) if ramps else np.arange(len(means))
        for column, place in zip(columns.columns, columns.slices, strict=True):
            if column.levels and not (column.rare or column.open):
                own = list(range(place.start, place.start + len(column.levels)))
                if column.flag:
                    own.append(place.stop - 1)
                features = np.flatnonzero(np.isin(inputs, own))
                if len(features):
                    found.append((features, means[inputs[features]]))
        return found

    # A run that is cut short

    def _offer(self, loss: float, net: Net) -> None:
        if math.isfinite(loss) and loss <= self._best_scored[0]:
            self._best_scored = loss, net

    def finished_net(self) -> Net | None:
        """The mean of the members that have been trained to their end, if any has."""
        if self._result is not None:
            return self._result.raw_net
        nets = _finished(self._members)
        return self._mean_of([*nets, *self._kept_pilots][:MOST_MEMBERS]).raw_net if nets else None

    def best_so_far(self) -> Net | None:
        """The `finished_net`, or else the net with the lowest held-out loss or the most updates."""
        if (finished := self.finished_net()) is not None:
            return finished
        (lowest, best), most_updates = self._best_scored, 0
        for member in *self._running_pilots, *self._members:
            outcome = member.outcome()
            if outcome is None or outcome.divergence:
                continue
            loss = (outcome.history.get("val_loss") or [math.inf])[-1]
            if loss < lowest:
                lowest, best = loss, outcome.nets
            elif lowest == math.inf and outcome.updates > most_updates:
                most_updates, best = outcome.updates, outcome.nets
        return None if best is None else self._mean_of([best]).raw_net


def _finished(members: Sequence[Member]) -> list[Net]:
    outcomes = filter(None, (member.outcome() for member in members))
    return [own.nets for own in outcomes if own.history.stop_reason in ("epochs", "patience")]


def _notes(chosen: Sequence[Setting], members: int, options: Options) -> list[str]:
    notes = []
    if chosen:
        level = SETTINGS.index(chosen[0]) + 1
        notes.append(f"Validation chose regularisation {level} of {len(SETTINGS)}.")
    if members > 1:
        notes.append(f"The net is the mean of {members} members. The history is that of the first.")
    if "class_weight" in options:
        notes.append("With class_weight, probabilities lean towards the classes that it favours.")
    return notes
