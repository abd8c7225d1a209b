"""A fit that goes on over rows as they come, for the estimators' `partial_fit`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mlpfit.net.net import Net
from mlpfit.tabular.columns import class_weights
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.fitting import drawing, optimizing, settings, starting
from mlpfit.tabular.fitting.choices import TrainingChoices
from mlpfit.tabular.fitting.examples import Examples
from mlpfit.tabular.fitting.fitting import Fit
from mlpfit.tabular.fitting.standardizing import ScaledNet
from mlpfit.training.trainer import Trainer

_SMOOTHING_OF_0_1 = 0.1
"""Release 0.1.0 smoothed labels. A net that it stored goes on with the loss that it had."""


class Stream:
    """A net that makes one pass at a time, at a steady rate."""

    def __init__(self, scaled_net: ScaledNet | None = None, smoothing: float = 0) -> None:
        self.scaled_net = scaled_net
        """The net so far. The first rows decide the scaling, if there is none yet."""
        self._smoothing = smoothing
        self._trainer: Trainer[Net] | None = None
        self._trained_with: tuple[object, ...] | None = None

    def to_state(self) -> dict[str, Any]:
        """For a pickle. A trainer has none, so the net goes on with a fresh optimizer."""
        assert self.scaled_net is not None
        return self.scaled_net.to_state() | {"smoothing": self._smoothing}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Stream":
        smoothing = state.get("smoothing", _SMOOTHING_OF_0_1 if state["heads"] else 0)
        return cls(ScaledNet.from_state(state), smoothing)

    def fit(self, problem: Problem, choices: TrainingChoices, draw_seed: Callable[[], int]) -> Fit:
        """One pass over these rows. A seed is drawn only to make a net or a trainer."""
        scaled = self.scaled_net or _first(problem, choices, draw_seed())
        net, standardizer = scaled.net, scaled.standardizer.keeping_constants()
        takes_all = choices.optimizer and optimizing.searches_line(choices.optimizer, net)
        usual = len(problem) if takes_all else settings.batch_size_for(len(problem))
        batch_size = choices.batch_size or usual
        options = choices.optimizer, choices.lr, choices.weight_decay
        if self._trainer is None or self._trained_with != options:
            seeded = replace(choices, seed=draw_seed())
            self._trainer = optimizing.trainer_for(
                net, settings.UNSEARCHED, seeded, batch_size=batch_size, steps=None
            )
            self._trained_with = options
        by_class = None
        if choices.class_weight is not None:
            by_class = class_weights.of_each_class(choices.class_weight, problem)
        examples = Examples.of(problem, standardizer, net.sizes[-1], class_weights=by_class)
        if self._smoothing:
            y = examples.y + self._smoothing * (1 / net.sizes[-1] - examples.y)
            examples = examples._replace(y=y)
        history = self._trainer.fit(
            examples.fields, epochs=1, batch_size=batch_size, progress=choices.progress
        )
        self.scaled_net = ScaledNet(self._trainer.net, standardizer)
        return Fit(self.scaled_net.raw(problem.encoding), history, self.scaled_net)


def _first(problem: Problem, choices: TrainingChoices, seed: int) -> ScaledNet:
    """It has no ramps, as the first rows may be too few to place any."""
    if choices.hidden is None:
        choices = replace(choices, hidden=drawing.MEMBER)
    start = starting.start(None, problem, problem.pick(problem.rows[:0]), choices)
    return ScaledNet(drawing.as_shipped(start.net(settings.UNSEARCHED, seed)), start.standardizer)
