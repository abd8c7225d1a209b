"""A member, which is one net with all that it is trained on, and the run that trains members.

`Run.train` is the loop of every fit. It takes each chunk of batches from the feed, has the engine
update on it, and enters the results in the ledger, which says when to stop.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import jax
import numpy as np

from mlpfit.base.errors import InputError, warn
from mlpfit.base.types import AnyArray, Indices, Mask, PyTree
from mlpfit.core import settings
from mlpfit.core.objectives import Supervised
from mlpfit.core.rule import UpdateRule
from mlpfit.net.net import Net
from mlpfit.training import interrupts
from mlpfit.training.engine import Engine, diverged
from mlpfit.training.feed.feeds import Chunk, Feed, Resident, overlap
from mlpfit.training.feed.fields import Dataset
from mlpfit.training.feed.schedule import BatchSchedule, padded_width
from mlpfit.training.feed.shuffling import Shuffler
from mlpfit.training.feed.source import DataSource
from mlpfit.training.history import History, Ledger, Status, describe
from mlpfit.training.options import BATCH_SIZE, FitOptions
from mlpfit.training.programs import ChunkResult
from mlpfit.training.progress import Progress
from mlpfit.training.scoring import Scorer, Scoring
from mlpfit.training.states import PackedState


class Outcome(NamedTuple):
    """What training has made of a member."""

    nets: PyTree
    history: History
    figures: dict[str, float]
    """The figures of the epoch that the nets are from."""
    updates: int
    divergence: str | None
    """Where it diverged, in words, if it did."""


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
    result: "Outcome | tuple[Run, int] | None" = None
    """Set by a `Runner`: while it trains, its run and its index there, and then its outcome."""

    @classmethod
    def of(
        cls,
        rule: UpdateRule,
        nets: PyTree,
        streams: tuple[AnyArray, Shuffler],
        source: DataSource,
        *,
        searches_line: bool,
        fold: int = 0,
        number: int | None = None,
    ) -> "Member":
        """A member that trains on a fold of the source, with the source's options.

        `streams` are the key data and the shuffler. An optimizer that `searches_line`, as L-BFGS
        does, gets all the rows in each batch by default.
        """
        options = source.options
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
        return cls(rule, nets, *streams, training, validation, options, batch_size, number)

    def width(self, devices: int = 1) -> int | None:
        """The rows that its batches are padded to, or None if its objective allows no padding."""
        if not self.rule.objective.allows_padding:
            return None
        return padded_width(len(self.training.rows), self.batch_size, devices)

    def outcome(self) -> Outcome | None:
        """As it stands now, even while a thread trains it. None if it has made no update."""
        result = self.result
        if result is None or isinstance(result, Outcome):
            return result
        # A device that has failed must not cost the members that had ended.
        with settings.for_running(), suppress(MemoryError, jax.errors.JaxRuntimeError):
            return result[0].outcome(result[1])
        return None

    def raise_if_diverged(self) -> None:
        if (outcome := self.outcome()) and outcome.divergence:
            raise diverged(outcome.divergence, outcome.updates)


class Run:
    """One call's training of an engine's members, from its first chunk to its last."""

    def __init__(
        self,
        engine: Engine,
        members: Sequence[Member],
        options: FitOptions,
        context: PyTree,
        resident: Resident,
        started: float,
    ) -> None:
        """`started` is when the user's call began, on the clock of `time.monotonic`."""
        first = members[0]  # A run that spans hosts has no other.
        engine.placement.require_same(
            rows=len(first.training.rows),
            validation_rows=len(first.validation.rows) if first.validation else 0,
            epochs=options.epochs,
            batch_size=min(first.batch_size, len(first.training.rows)),
            callback_every=options.callback_every if options.callback else 0,
        )
        self.engine, self.members, self.options = engine, members, options
        self._context, self._resident, self._started = context, resident, started
        self._schedule = BatchSchedule(
            resident.join([member.training for member in members]),
            first.batch_size,
            first.width(len(engine.placement.devices)),
            drop_last=options.drop_last,
            shufflers=[member.shuffler for member in members] if options.shuffle else (),
        )
        self._held_out = resident.join([own.validation for own in members if own.validation])
        resident.drop_joined_except([*self._schedule.data, *self._held_out])
        self.ledger = Ledger(
            engine.rule.objective,
            epochs=options.epochs,
            patience=options.patience,
            target_loss=options.target_loss,
            members=len(members),
            steps_per_epoch=self._schedule.steps_per_epoch,
            validates=bool(self._held_out),
        )
        self._best = engine.state
        """With `patience`, each member's state after its best epoch so far."""
        self.has_called_back = False

    def train(self) -> None:
        """Train until every member has a reason to stop."""
        options, placement = self.options, self.engine.placement
        wants_bar = options.progress if placement.is_first else False
        try:
            with (
                interrupts.deferred() as interrupt,
                closing(Progress(wants_bar, options.timeout)) as progress,
            ):
                if options.epochs:
                    self._train_chunks(interrupt.is_set, progress)
        finally:
            self.ledger.stop("interrupted")

    def _train_chunks(self, is_interrupted: Callable[[], bool], progress: Progress) -> None:
        engine, ledger, options, schedule = self.engine, self.ledger, self.options, self._schedule
        placement = engine.placement
        # Validation and callbacks need the net as it is at the end of an epoch.
        pause_every = 1 if self._held_out else options.epochs
        if options.callback:
            pause_every = min(pause_every, options.callback_every)
        feed = Feed(schedule, placement, self._resident, engine.kernel, stacked=engine.stacked)
        is_lean = feed.is_in_place and isinstance(engine.rule.objective, Supervised)
        capacities = schedule.capacities(pause_every, engine.weights, placement, is_lean=is_lean)
        starts_soon = not placement.accelerated
        chunks = feed.chunks(
            schedule.spans(options.epochs, capacities, pause_every, starts_soon=starts_soon)
        )
        scorer = None
        if self._held_out:
            batch_size = options.batch_size or BATCH_SIZE
            scorer = Scorer(engine, self._held_out, batch_size, self._resident)
        self._context, self._best = placement.put_all(self._context), engine.state

        # An accelerator starts each chunk before the last one's results are read. Those can only
        # stop members, whose further steps are then dropped. But a callback may change the rate,
        # hosts agree through the devices' own queue, and a CPU has no cores to spare.
        ahead = placement.accelerated and not options.callback and not placement.spans_hosts
        latest: PackedState | None = None  # When ahead, the state after the chunk started last.
        steps_started = 0

        def start(chunk: Chunk) -> tuple[ChunkResult, Scoring]:
            nonlocal latest, steps_started
            steps = chunk.steps * ledger.running
            result = engine.train(latest or engine.state, chunk, steps, self._context)
            latest = result.state if ahead else None
            steps_started += chunk.steps
            if scorer and steps_started % schedule.steps_per_epoch == 0:
                return result, scorer.start(result.state, self._context)
            return result, []

        for chunk, (result, scoring) in overlap(chunks, start, ahead=ahead):
            epochs_before = ledger.epochs
            self._settle(chunk, result)
            ended = ledger.epochs > epochs_before
            if scorer and ended.any():
                improved = ledger.record_validation(scorer.finish(scoring), ended)
                if options.patience is not None:
                    self._best = engine.select(improved, engine.state, self._best)
            # Another host may have been asked to log, even if this one has not.
            if options.logger or options.callback or placement.spans_hosts:
                self._report(ended, epochs_before)
            ledger.stop("epochs", ledger.epochs == options.epochs)
            is_late = time.monotonic() - self._started >= (options.timeout or np.inf)
            if placement.interrupted_anywhere(here=is_interrupted()):
                ledger.stop("interrupted")
            elif placement.on_any_host(is_late):
                ledger.stop("timeout")
            is_over = not ledger.running.any()
            if progress.is_due(last=is_over):
                progress.show(*ledger.progress(), last=is_over)
            if is_over:
                break
        ends_on_best = np.array(list(map(ledger.ends_on_best, range(len(self.members)))))
        engine.state = engine.select(ends_on_best, self._best, engine.state)

    def _settle(self, chunk: Chunk, result: ChunkResult) -> None:
        """Adopt a chunk's result, replaying less of it if a member should have stopped inside.

        Of each member's `planned` steps, the first `sound` stayed finite. The ledger keeps those,
        or fewer if an epoch among them reached `target_loss`.
        """
        engine, ledger = self.engine, self.ledger
        running = ledger.running

        def replay(steps: Indices) -> ChunkResult:
            return engine.train(engine.state, chunk, steps, self._context)

        stats, was_finite = engine.fetch(result.measured)
        planned = sound = chunk.steps * running
        failed = result  # It ends on the step that diverged, to tell which part of a tree did.
        if not was_finite[running].all():
            sound = engine.finite_steps(replay, planned, was_finite)
            failed = replay(np.minimum(sound + 1, planned))
        kept = ledger.record(stats.tallies, chunk, sound)
        for i in np.flatnonzero(ledger.running & (sound < planned)).tolist():
            epoch, batch = divmod(ledger.steps[i], ledger.steps_per_epoch)
            where = f"epoch {epoch + 1}, at batch {batch + 1}{engine.blamed_parts(failed, i)}"
            ledger.diverge(i, f"Training reached NaN or infinity in {where}")
        engine.adopt(result if (kept == planned).all() else replay(kept), running)

    def _report(self, ended: Mask, epochs_before: Indices) -> None:
        """Log the epochs that these members have just ended, and call back."""
        engine, ledger, options = self.engine, self.ledger, self.options
        placement, logger, every = engine.placement, options.logger, options.log_every
        steps_between_calls = options.callback_every * ledger.steps_per_epoch
        for i in np.flatnonzero(ended).tolist():
            if i in ledger.divergences:
                continue
            member, epoch, verdict = self.members[i], int(ledger.epochs[i]), None
            with placement.together():
                if logger and placement.is_first:
                    who = "" if member.number is None else f"member {member.number}  "
                    for n in range((int(epochs_before[i]) // every + 1) * every, epoch + 1, every):
                        figures = describe(ledger.figures_at(i, n))
                        logger(f"{who}epoch {n}/{options.epochs}  {figures}")
                if options.callback and int(ledger.steps[i]) % steps_between_calls == 0:
                    self.has_called_back = True
                    nets = engine.nets(member.nets, engine.state, i)
                    latest = MappingProxyType(ledger.figures_at(i, epoch))
                    verdict = options.callback(Status(epoch, latest, nets, member.number))
                # Only True stops the run: `lambda status: file.write(...)` returns a number.
                is_flag = isinstance(verdict, bool) or getattr(verdict, "dtype", None) == np.bool_
                wants_to_stop = is_flag and bool(verdict)
            if placement.on_any_host(wants_to_stop):
                ledger.stop("callback", ledger.only(i))

    def outcome(self, i: int) -> Outcome | None:
        """That of member `i` as the run stands now. None if it was cut off before any update."""
        ledger = self.ledger
        history, updates = ledger.history(i), int(ledger.steps[i])
        if history.stop_reason is None:  # A second Ctrl-C does not wait for the threads.
            history = History(history, "interrupted", history.best_epoch)
        if not updates and history.stop_reason == "interrupted":
            return None
        # A run that raised has not gone back to the best epochs of the members that had ended.
        state = self._best if ledger.ends_on_best(i) else self.engine.state
        nets = self.engine.nets(self.members[i].nets, state, i)
        return Outcome(nets, history, ledger.final_figures(i), updates, ledger.divergences.get(i))
