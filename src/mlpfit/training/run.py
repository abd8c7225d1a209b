"""The run that trains members.

`Run.train` is the loop of every fit. It takes each chunk of batches from the feed, has the engine
update on it, and enters the results in the ledger, which says when to stop.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType

import numpy as np

from mlpfit.base.types import Indices, Mask, PyTree
from mlpfit.core.objectives import Supervised
from mlpfit.training import interrupts, turns
from mlpfit.training.engine import Engine
from mlpfit.training.feed.feeds import Chunk, Feed, Resident, overlap
from mlpfit.training.feed.schedule import BatchSchedule, Cuts
from mlpfit.training.history import Ledger, Status, describe
from mlpfit.training.member import Member, Outcome, Pause
from mlpfit.training.options import BATCH_SIZE, FitOptions
from mlpfit.training.programs import ChunkResult
from mlpfit.training.progress import Progress
from mlpfit.training.scoring import Scorer, Scores, Validator
from mlpfit.training.states import PackedState


@dataclass
class _Milestone:
    """A run as it stood at the end of an epoch, once all had been done about that epoch."""

    ledger: Ledger
    state: PackedState
    best: PackedState
    outcomes: dict[Member, Outcome] | None = None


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
        *,
        until: int | None = None,
        keeps_milestones: bool = False,
        scores_apart: bool = False,
    ) -> None:
        """`started` is when the user's call began, on the clock of `time.monotonic`.

        Members that have paused go on from there, and any that have ended sit out. The run pauses
        after the epoch `until`. If it `keeps_milestones`, each chunk that ends an epoch sets one.
        If it `scores_apart`, no validation is compiled into its loop.
        """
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
        self._taking_part = {own: i for i, own in enumerate(members) if not own.has_ended}
        self._epochs = range(
            max(own.epochs_done for own in self._taking_part),
            options.epochs if until is None else until,
        )
        self._keeps_milestones, self._scores_apart = keeps_milestones, scores_apart
        self._milestone: _Milestone | None = None
        self._validator: Validator | None = None
        if len(self._taking_part) < len(members):  # The reason of those that sit out is never read.
            self.ledger.stop("interrupted", np.array([own.has_ended for own in members]))
        if self._epochs.start:
            self._resume()

    def _resume(self) -> None:
        engine, paused = self.engine, [None if m.has_ended else m.milestone for m in self.members]
        pauses = [own and own.pause for own in paused]
        self.ledger.resume([own and own.history for own in paused])
        if self.options.patience is not None:
            self._best = engine.refilled([own and own.best for own in pauses])
        engine.state = engine.refilled([own and own.latest for own in pauses])

    def train(self) -> bool:
        """Train until each member pauses or has a reason to stop. False if it is interrupted."""
        options, placement = self.options, self.engine.placement
        wants_bar = options.progress if placement.is_first else False
        try:
            with (
                interrupts.deferred() as interrupt,
                closing(Progress(wants_bar, options.timeout)) as progress,
            ):
                is_whole = not self._epochs or self._train_chunks(interrupt.is_set, progress)
                if is_whole:
                    self._set_milestone()
        finally:
            self.ledger.stop("interrupted")
            self._validator = None  # It holds rows.
        return is_whole

    def _train_chunks(self, is_interrupted: Callable[[], bool], progress: Progress) -> bool:
        engine, ledger, options = self.engine, self.ledger, self.options
        placement, chunks, validator = engine.placement, self._chunks(), self._validator
        self._context = placement.put_all(self._context)
        if not self._epochs.start:
            self._best = engine.state

        # An accelerator starts each chunk before the last one's results are read. Those can only
        # stop members, whose further steps are then dropped. But a callback may change the rate,
        # hosts agree through the devices' own queue, and a CPU has no cores to spare.
        ahead = placement.accelerated and not options.callback and not placement.spans_hosts
        latest: PackedState | None = None  # When ahead, the state after the chunk started last.

        def start(chunk: Chunk) -> tuple[ChunkResult, Callable[[], Scores | None]]:
            nonlocal latest
            result = self._train(latest or engine.state, chunk, chunk.steps * ledger.running)
            latest = result.state if ahead else None
            if validator:
                return result, validator.start(result, chunk, self._context)
            return result, lambda: None

        is_whole = True
        for chunk, (result, scores) in overlap(chunks, start, ahead=ahead):
            epochs_before = ledger.epochs
            turns.step_aside_for(result.measured.arrays)
            self._settle(chunk, result, scores())
            # Another host may have been asked to log, even if this one has not.
            if options.logger or options.callback or placement.spans_hosts:
                self._report(ledger.epochs > epochs_before, epochs_before)
            ledger.stop("epochs", ledger.epochs == options.epochs)
            if self._keeps_milestones and (chunk.start + chunk.steps) % ledger.steps_per_epoch == 0:
                self._set_milestone()
            is_late = time.monotonic() - self._started >= (options.timeout or np.inf)
            if placement.interrupted_anywhere(here=is_interrupted()):
                is_whole = not ledger.running.any()
                ledger.stop("interrupted")
            elif placement.on_any_host(is_late):
                ledger.stop("timeout")
            is_over = not ledger.running.any()
            if progress.is_due(last=is_over):
                progress.show(*ledger.progress(), last=is_over)
            if is_over:
                break
        engine.state = engine.select(ledger.going_back, self._best, engine.state)
        return is_whole

    def _chunks(self) -> Iterator[Chunk]:
        """Set the feed up, and the validation with it."""
        engine, options, schedule = self.engine, self.options, self._schedule
        placement, validator = engine.placement, None
        # A callback needs the net as it is at the end of an epoch.
        pause_every = options.epochs
        if options.callback:
            pause_every = min(pause_every, options.callback_every)
        if self._held_out:
            batch_size = options.batch_size or BATCH_SIZE
            scorer = Scorer(engine, self._held_out, batch_size, self._resident)
            self._validator = validator = Validator(
                engine, scorer, schedule, options.patience, is_apart=self._scores_apart
            )
            pause_every = pause_every if validator.is_inside else 1
        feed = Feed(schedule, placement, self._resident, engine.kernel, stacked=engine.stacked)
        is_lean = feed.is_in_place and isinstance(engine.rule.objective, Supervised)
        capacities = schedule.capacities(pause_every, engine.weights, placement, is_lean=is_lean)
        cuts = Cuts(
            pause_every,
            validator.most_epochs(min(capacities)) if validator and validator.is_inside else None,
            None if placement.accelerated else options.patience,
            starts_soon=not placement.accelerated,
            ends_on_epochs=self._keeps_milestones,
        )
        return feed.chunks(schedule.spans(self._epochs, capacities, cuts))

    def _train(self, state: PackedState, chunk: Chunk, steps: Indices) -> ChunkResult:
        return (self._validator or self.engine).train(state, chunk, steps, self._context)

    def _settle(self, chunk: Chunk, result: ChunkResult, scores: Scores | None) -> None:
        """Adopt a chunk's result, replaying less of it if a member should have stopped inside.

        Of each member's `planned` steps, the first `sound` stayed finite. The ledger keeps those,
        or fewer if an epoch among them has given a reason to stop.
        """
        engine, ledger = self.engine, self.ledger
        running, replay = ledger.running, partial(self._train, engine.state, chunk)
        stats, was_finite = engine.fetch(result.measured)
        planned = sound = chunk.steps * running
        failed = result  # It ends on the step that diverged, to tell which part of a tree did.
        if not was_finite[running].all():
            sound = engine.finite_steps(replay, planned, was_finite)
            failed = replay(np.minimum(sound + 1, planned))
        kept = ledger.record(stats.tallies, chunk, sound, scores and scores.figures)
        for i in np.flatnonzero(ledger.running & (sound < planned)).tolist():
            epoch, batch = divmod(ledger.steps[i], ledger.steps_per_epoch)
            where = f"epoch {epoch + 1}, at batch {batch + 1}{engine.blamed_parts(failed, i)}"
            ledger.diverge(i, f"Training reached NaN or infinity in {where}")

        if scores and self.options.patience is not None:
            to_best = np.maximum(ledger.best_epochs * ledger.steps_per_epoch - chunk.start, 0)
            # The ledger sums in float64, so at a near tie it may prefer another epoch.
            agrees = (to_best == scores.best_steps)[to_best > 0].all()
            best = scores.best if agrees and scores.best else replay(to_best).state
            self._best = engine.select(to_best > 0, best, self._best)
        if (kept == planned).all():
            engine.adopt(result, running)
            return
        goes_back = ledger.going_back & (kept < planned)  # These need no state of their last step.
        engine.adopt(result if (goes_back | (kept == planned)).all() else replay(kept), running)
        engine.state = engine.select(goes_back, self._best, engine.state)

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

    def outcome(self, member: Member) -> Outcome | None:
        """As the run stands now. None if the member was cut off before any update."""
        now = _Milestone(self.ledger, self.engine.state, self._best)
        outcome = self._outcome(now, self._taking_part[member])
        if outcome.history.stop_reason is None:  # A second Ctrl-C does not wait for the threads.
            outcome = outcome.ended_by("interrupted")
        return outcome if outcome.updates or outcome.history.stop_reason != "interrupted" else None

    def _set_milestone(self) -> None:
        self._milestone = _Milestone(copy(self.ledger), self.engine.state, self._best)

    def milestones(self) -> dict[Member, Outcome]:
        """The outcomes at the latest point that the run could go on from, if it has passed one."""
        last, engine = self._milestone, self.engine
        if last is None or last.outcomes is not None:
            return (last and last.outcomes) or {}
        running, ending = last.ledger.running, replace(last, ledger=copy(last.ledger))
        ending.ledger.stop("paused")  # `Outcome.ended_by` replaces this before a caller sees it.
        outcomes = {own: self._outcome(ending, i) for own, i in self._taking_part.items()}
        if running.any():
            latest = engine.flattened(last.state)
            best = None if self.options.patience is None else engine.flattened(last.best)
            for own, i in self._taking_part.items():
                if running[i]:
                    pause = Pause(latest[i], best[i] if best else None)
                    outcomes[own] = outcomes[own]._replace(pause=pause)
        last.outcomes = outcomes
        return outcomes

    def _outcome(self, at: _Milestone, i: int) -> Outcome:
        ledger = at.ledger
        # A run that raised has not gone back to the best epochs of the members that had ended.
        state = at.best if ledger.ends_on_best(i) else at.state
        nets = self.engine.nets(self.members[i].nets, state, i)
        return Outcome(nets, ledger.history(i), int(ledger.steps[i]), ledger.divergences.get(i))
