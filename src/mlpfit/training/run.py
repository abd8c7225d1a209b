"""The loop that drives an engine through its epochs, for one net or for many at once."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from mlpfit.base.types import Indices, Mask, PyTree
from mlpfit.training import interrupts
from mlpfit.training.divergence import blamed_parts, finite_steps
from mlpfit.training.engine import Engine
from mlpfit.training.feed import hosts
from mlpfit.training.feed.feeds import Chunk, Feed, overlap
from mlpfit.training.feed.placement import memory_advice
from mlpfit.training.feed.resident import Resident
from mlpfit.training.feed.timetable import Timetable
from mlpfit.training.fit_options import FitOptions
from mlpfit.training.history import Status, describe
from mlpfit.training.ledger import Ledger
from mlpfit.training.member import BATCH_SIZE, Member
from mlpfit.training.programs import ChunkResult, PackedState
from mlpfit.training.progress import Progress
from mlpfit.training.scoring import Scorer, Scoring


class _Started(NamedTuple):
    """The device's work on one chunk, which may not be done yet."""

    result: ChunkResult
    validation: list[Scoring]
    """Of the result's state. It is empty unless the chunk ends an epoch."""


@dataclass(kw_only=True)
class Run:
    """One call's training of an engine's members, from its first chunk to its last."""

    engine: Engine
    members: Sequence[Member]
    """All train on rows of the same fields, and likewise validate."""
    options: FitOptions
    context: PyTree
    resident: Resident
    started: float
    """When the user's call began, on the clock of `time.monotonic`."""
    net_of: Callable[[int], PyTree]
    """A member's net as it is now."""
    has_called_back: bool = False

    def __post_init__(self) -> None:
        self._timetable = Timetable([member.batching for member in self.members])
        self._held_out = [member.validation for member in self.members if member.validation]
        self.ledger = Ledger(
            self.engine.objective,
            self.options,
            members=len(self.members),
            steps_per_epoch=self._timetable.steps_per_epoch,
            validates=bool(self._held_out),
        )
        self.best = self.engine.state
        """With `patience`, each member's state after its best epoch so far."""
        self._scorer: Scorer | None = None
        self._steps_started = 0
        self._state_ahead: PackedState | None = None
        """That of the chunk started last, if the next is started before it has been adopted."""

    def train(self) -> None:
        """Train until every member has a reason to stop."""
        wants_bar = self.options.progress if hosts.is_first(self.engine.placement) else False
        try:
            with (
                interrupts.deferred() as interrupt,
                closing(Progress(wants_bar, self.options.timeout)) as progress,
                memory_advice(),
            ):
                if self.options.epochs:
                    self._train_chunks(interrupt.is_set, progress)
        finally:
            self.ledger.stop("interrupted")

    def _train_chunks(self, is_interrupted: Callable[[], bool], progress: Progress) -> None:
        engine, ledger, options, timetable = self.engine, self.ledger, self.options, self._timetable
        pause_every = self._epochs_between_pauses()
        spans = timetable.spans(
            options.epochs, engine.capacities(timetable, pause_every), pause_every
        )
        feed = Feed(timetable, engine.placement, self.resident, stacked=engine.stacked)
        if self._held_out:
            batch_size = options.batch_size or BATCH_SIZE
            self._scorer = Scorer(engine, self._held_out, batch_size, self.resident)
        self.context = engine.placement.put_all(self.context)
        self.best = engine.state

        for chunk, started in overlap(feed.chunks(spans), self._start, ahead=self._runs_ahead):
            epochs_before = ledger.epochs
            self._settle(chunk, started.result)
            ended = ledger.epochs > epochs_before
            if self._scorer and ended.any():
                improved = ledger.record_validation(self._scorer.finish(started.validation), ended)
                if options.patience is not None:
                    self.best = engine.select(improved, engine.state, self.best)
            self._report(ended, epochs_before)
            ledger.stop("epochs", ledger.epochs == options.epochs)
            self._check_outside_reasons(interrupted=is_interrupted())
            is_over = not ledger.running.any()
            if progress.is_due(last=is_over):
                self._show(progress, last=is_over)
            if is_over:
                break
        engine.state = engine.select(ledger.ending_on_best(), self.best, engine.state)

    @property
    def _runs_ahead(self) -> bool:
        """Whether each chunk is started before the last one's results are read.

        They can only stop members, whose further steps are then dropped. But a callback may change
        the rate, hosts agree through the devices' own queue, and a CPU has no cores to spare.
        """
        placement = self.engine.placement
        return placement.accelerated and not self.options.callback and not placement.spans_hosts

    def _epochs_between_pauses(self) -> int:
        """Validation and callbacks need the net as it is at the end of an epoch."""
        if self._held_out:
            return 1
        if self.options.callback:
            return min(self.options.callback_every, self.options.epochs)
        return self.options.epochs

    def _start(self, chunk: Chunk) -> _Started:
        state = self._state_ahead or self.engine.state
        result = self.engine.train(state, chunk.for_members(self.ledger.running), self.context)
        if self._runs_ahead:
            self._state_ahead = result.state
        self._steps_started += chunk.steps
        if self._scorer and self._steps_started % self._timetable.steps_per_epoch == 0:
            return _Started(result, self._scorer.start(result.state, self.context))
        return _Started(result, [])

    def _settle(self, chunk: Chunk, result: ChunkResult) -> None:
        """Adopt a chunk's result, replaying less of it if a member should have stopped inside."""
        engine, ledger = self.engine, self.ledger
        running = ledger.running

        def replay(steps: Indices) -> ChunkResult:
            return engine.train(engine.state, chunk.first_steps(steps), self.context)

        stats, was_finite = engine.fetch(result.measured)
        planned = sound = chunk.steps * running
        failed = result
        if not was_finite[running].all():
            sound = finite_steps(engine, replay, planned, was_finite)
            failed = replay(np.minimum(sound + 1, planned))
        kept = ledger.record(stats.tallies, chunk, sound)
        for i in np.flatnonzero(ledger.running & (sound < planned)).tolist():
            epoch, batch = divmod(ledger.steps[i], ledger.steps_per_epoch)
            where = f"epoch {epoch + 1}, at batch {batch + 1}{blamed_parts(engine, failed, i)}"
            ledger.diverge(i, f"Training reached NaN or infinity in {where}")
        engine.adopt(result if (kept == planned).all() else replay(kept), running)

    def _report(self, ended: Mask, epochs_before: Indices) -> None:
        """Log the epochs that these members have just ended, and call back."""
        placement, ledger = self.engine.placement, self.ledger
        # Another host may have been asked to log, even if this one has not.
        if not (self.options.logger or self.options.callback or placement.spans_hosts):
            return
        for i in np.flatnonzero(ended).tolist():
            if i in ledger.divergences:
                continue
            with hosts.together(placement):
                if hosts.is_first(placement):
                    self._log(i, since=int(epochs_before[i]))
                wants_to_stop = self._call_back(i)
            if any(hosts.on_any_host(placement, wants_to_stop)):
                ledger.stop("callback", ledger.only(i))

    def _log(self, i: int, since: int) -> None:
        logger, every, number = self.options.logger, self.options.log_every, self.members[i].number
        if logger is None:
            return
        who = "" if number is None else f"member {number}  "
        next_logged = (since // every + 1) * every
        for epoch in range(next_logged, self.ledger.epochs[i] + 1, every):
            figures = describe(self.ledger.figures_at(i, epoch))
            logger(f"{who}epoch {epoch}/{self.options.epochs}  {figures}")

    def _call_back(self, i: int) -> bool:
        """Call the callback if it is due, and say whether it asks to stop."""
        ledger, callback = self.ledger, self.options.callback
        steps_between_calls = self.options.callback_every * ledger.steps_per_epoch
        if callback is None or int(ledger.steps[i]) % steps_between_calls:
            return False
        epoch = int(ledger.epochs[i])
        figures = MappingProxyType(ledger.figures_at(i, epoch))
        self.has_called_back = True
        verdict = callback(Status(epoch, figures, self.net_of(i), self.members[i].number))
        # Only True stops the run: `lambda status: file.write(...)` returns a number.
        is_boolean = isinstance(verdict, bool) or getattr(verdict, "dtype", None) == np.bool_
        return is_boolean and bool(verdict)

    def _check_outside_reasons(self, *, interrupted: bool) -> None:
        placement, timeout = self.engine.placement, self.options.timeout
        is_late = timeout is not None and time.monotonic() - self.started >= timeout
        if hosts.interrupted_anywhere(placement, here=interrupted):
            self.ledger.stop("interrupted")
        elif any(hosts.on_any_host(placement, is_late)):
            self.ledger.stop("timeout")

    def _show(self, progress: Progress, *, last: bool) -> None:
        """The bar of a lone member. A sweep has its own."""
        ledger, epochs = self.ledger, self.options.epochs
        steps, whole_epochs = int(ledger.steps[0]), int(ledger.epochs[0])
        steps_per_epoch = ledger.steps_per_epoch
        epoch, batch = divmod(max(0, steps - 1), steps_per_epoch)
        has_just_ended_epoch = whole_epochs > 0 and steps == whole_epochs * steps_per_epoch
        latest = ledger.figures_at(0, whole_epochs) if whole_epochs else {}
        losses = {"loss": latest["loss"] if has_just_ended_epoch else ledger.latest_loss}
        if "val_loss" in latest:
            losses["val_loss"] = latest["val_loss"]
        where = (
            f"epoch {epoch + 1}/{epochs}  batch {batch + 1}/{steps_per_epoch}  {describe(losses)}"
        )
        progress.show(steps / (steps_per_epoch * epochs), where, int(ledger.rows[0]), last=last)
