"""A member, which is one net with all that it is trained on, and what has become of it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax

from mlpfit.base.errors import InputError, warn
from mlpfit.base.types import AnyArray, PyTree
from mlpfit.core import settings
from mlpfit.core.rule import UpdateRule
from mlpfit.net.net import Net
from mlpfit.training.engine import diverged
from mlpfit.training.feed.fields import Arrays, Dataset
from mlpfit.training.feed.schedule import padded_width
from mlpfit.training.feed.shuffling import Shuffler
from mlpfit.training.feed.source import DataSource
from mlpfit.training.history import History, stopped_by
from mlpfit.training.options import BATCH_SIZE, FitOptions


class Pause(NamedTuple):
    """The states with which a member can go on from the end of an epoch, each `flattened`."""

    latest: Arrays
    best: Arrays | None
    """With `patience`, that of its best epoch."""


class Outcome(NamedTuple):
    """What training has made of a member. If it has paused, these are what it would end with."""

    nets: PyTree
    history: History
    updates: int
    divergence: str | None
    """Where it diverged, in words, if it did."""
    pause: Pause | None = None

    def ended_by(self, reason: str) -> "Outcome":
        return self._replace(history=stopped_by(reason, self.history), pause=None)


class UnderWay(Protocol):
    """What a member needs of the `Run` that trains it."""

    def outcome(self, member: "Member") -> Outcome | None: ...
    def milestones(self) -> "dict[Member, Outcome]": ...


@dataclass(eq=False)
class Member:
    """One net, or one tree of them, with all that it takes to train it.

    A lone fit has one member. A sweep has one for each setting, seed and fold.
    """

    rule: UpdateRule
    nets: PyTree
    key_data: AnyArray
    """The key for dropout and for an objective. A `Runner` starts an engine from this, the rule and
    the nets. A `Trainer` keeps its engine from call to call, and so does not read it."""
    shuffler: Shuffler
    training: Dataset
    validation: Dataset | None
    options: FitOptions
    batch_size: int
    number: int | None = None
    """Its place in a sweep."""
    draw: Callable[[], PyTree] | None = None
    """Makes the nets to start from, if `nets` have no weights, as a sweep's have not."""
    run: UnderWay | None = None
    """Set by a `Runner`, for as long as it trains, or for good if that is cut short."""
    milestone: Outcome | None = None
    """What its latest whole run has left, or a checkpoint has kept."""

    @classmethod
    def of(
        cls,
        rule: UpdateRule,
        nets: PyTree,
        streams: tuple[AnyArray, Shuffler],
        source: DataSource,
        options: FitOptions,
        *,
        searches_line: bool,
        fold: int = 0,
    ) -> "Member":
        """A member that trains on a fold of the source.

        `streams` are the key data and the shuffler. An optimizer that `searches_line`, as L-BFGS
        does, gets all the rows in each batch by default.
        """
        scaling = nets._encoding.scaling if isinstance(nets, Net) else None
        training, validation = source.divide(fold, scaling)
        if options.patience is not None and validation is None:
            raise InputError("patience watches val_loss: give validation_data or validation_split.")
        rows = len(training.rows)
        batch_size = options.batch_size or (rows if searches_line else BATCH_SIZE)
        if searches_line and batch_size < rows:
            warn(
                "This optimizer compares gradients from one update to the next, so it does best "
                "with all the rows in each. For that, leave batch_size out."
            )
        if options.drop_last and rows < batch_size:
            raise InputError(
                f"drop_last leaves no batch: batch_size is {batch_size}, with only {rows} rows."
            )
        return cls(rule, nets, *streams, training, validation, options, batch_size)

    def starting_nets(self) -> PyTree:
        return self.draw() if self.draw else self.nets

    def width(self, devices: int = 1) -> int | None:
        """The rows that its batches are padded to, or None if its objective allows no padding."""
        if not self.rule.objective.allows_padding:
            return None
        return padded_width(len(self.training.rows), self.batch_size, devices)

    @property
    def has_ended(self) -> bool:
        return self.milestone is not None and self.milestone.pause is None

    @property
    def epochs_done(self) -> int:
        """Those up to its milestone."""
        return self.milestone.history.epochs if self.milestone else 0

    def outcome(self) -> Outcome | None:
        """As it stands now, even while a thread trains it. None if it has made no update."""
        if run := self.run:
            # A device that has failed must not cost the members that had ended.
            with settings.for_running(), suppress(MemoryError, jax.errors.JaxRuntimeError):
                return run.outcome(self)
        milestone = self.milestone
        return milestone.ended_by("interrupted") if milestone and milestone.pause else milestone

    def raise_if_diverged(self) -> None:
        if (outcome := self.outcome()) and outcome.divergence:
            raise diverged(outcome.divergence, outcome.updates)


def milestones(members: Sequence[Member]) -> list[Outcome | None]:
    """Each one's outcome at the latest point that it could go on from. Any thread may ask."""
    under_way: dict[Member, Outcome] = {}
    with settings.for_running():
        for run in filter(None, {member.run for member in members}):
            with suppress(MemoryError, jax.errors.JaxRuntimeError):
                under_way |= run.milestones()
    return [under_way.get(member, member.milestone) for member in members]
