"""The loop that drives an engine through its epochs, for one net or for many at once."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from mlpfit.data import hosts
from mlpfit.data.feeds import Feed, Load, Resident
from mlpfit.data.placement import memory_advice
from mlpfit.display.progress import Progress
from mlpfit.engine.engine import Engine, finite_steps, first_steps
from mlpfit.engine.programs import Outcome
from mlpfit.engine.scoring import Scorer
from mlpfit.training import interrupts
from mlpfit.training.fit_options import FitOptions
from mlpfit.training.history import Status, describe
from mlpfit.training.member import Member

_OUTSIDE_REASONS = (None, "timeout", "interrupted")


@dataclass
class Run:
    engine: Engine
    members: Sequence[Member]
    """All train on rows of the same fields, and likewise validate."""
    options: FitOptions
    context: Any
    resident: Resident
    started: float
    """When the user's call began, on the clock of `time.monotonic`."""
    net_of: Callable[[int], Any]
    """A member's net as it is now."""
    has_called_back: bool = False

    def __call__(self) -> None:
        """Train until every member has a reason to stop."""
        wanted = self.options.progress if hosts.is_first(self.engine.placement) else False
        try:
            with (
                interrupts.deferred() as interrupt,
                closing(Progress(wanted, self.options.timeout)) as progress,
                memory_advice(),
            ):
                if self.options.epochs:
                    self._train(interrupt.is_set, progress)
        finally:
            for member in self.members:
                member.stop("interrupted")

    def _train(self, is_interrupted: Callable[[], bool], progress: Progress) -> None:
        engine, members, options = self.engine, self.members, self.options
        plans = [member.plan for member in members]
        held_out = [member.validation for member in members if member.validation]
        pause_every = 1 if held_out else options.callback_every if options.callback else None
        capacity = engine.capacity(plans, min(options.epochs, pause_every or options.epochs))
        feed = Feed(plans[0].data.fields, engine.placement, self.resident, stacked=engine.stacked)
        validate = Scorer(engine, held_out, options.batch_size, self.resident) if held_out else None
        chunks = [plan.chunks(options.epochs, capacity, pause_every) for plan in plans]
        best = engine.state

        for load, outcome in feed.overlap(chunks, self._start):
            earlier = [member.epochs for member in members]
            self._settle(self._of_running(load), outcome)
            ended = [i for i, member in enumerate(members) if member.epochs > earlier[i]]
            if validate and ended:
                figures, improved = validate(self.context), np.zeros(len(members), bool)
                improved[ended] = [members[i].record_validation(figures[i]) for i in ended]
                if options.patience is not None:
                    best = engine.select(improved, engine.state, best)
            for i in ended:
                self._report(i, since=earlier[i])
            self._check_clock(is_interrupted())
            is_over = all(member.stop_reason for member in members)
            if progress.is_due(last=is_over):
                self._show(progress, last=is_over)
            if is_over:
                break
        rewound = np.array([member.go_back_to_best() for member in members])
        engine.state = engine.select(rewound, best, engine.state)

    def _of_running(self, load: Load) -> Load:
        running = np.array([member.stop_reason is None for member in self.members])
        return load._replace(rows=load.rows * running[:, None])

    def _start(self, load: Load) -> Outcome:
        return self.engine.train(self._of_running(load), self.context)

    def _settle(self, load: Load, outcome: Outcome) -> None:
        """Adopt a chunk's outcome, replaying less of it if a member should have stopped inside."""
        engine = self.engine

        def replay(steps: Any) -> Outcome:
            return engine.train(first_steps(load, steps), self.context)

        (tallies, _), finite = engine.fetch(outcome.results)
        planned = sound = np.count_nonzero(load.rows, axis=1)
        if not finite.all():
            sound = finite_steps(lambda n: engine.fetch(replay(n).results)[1], planned, finite)
            load = first_steps(load, sound)
        kept = np.array([m.record(tallies, i, load.rows[i]) for i, m in enumerate(self.members)])
        for i in np.flatnonzero(sound < planned).tolist():
            if self.members[i].stop_reason is None:
                self.members[i].diverge()
        engine.adopt(outcome if (kept == planned).all() else replay(kept))

    def _report(self, i: int, since: int) -> None:
        """Log the epochs that a member has just ended, and call back."""
        member, options, placement = self.members[i], self.options, self.engine.placement
        if member.stop_reason == "diverged":
            return
        verdict: object = False
        with hosts.together(placement):
            if options.log and hosts.is_first(placement):
                first = since - since % options.log_every + options.log_every
                for epoch in range(first, member.epochs + 1, options.log_every):
                    figures = describe(member.figures_at(epoch))
                    who = "" if member.number is None else f"member {member.number}  "
                    options.log(f"{who}epoch {epoch}/{options.epochs}  {figures}")
            if (
                options.callback
                and member.steps % (options.callback_every * member.plan.steps_per_epoch) == 0
            ):
                now = MappingProxyType(member.figures_at(member.epochs))
                self.has_called_back = True
                verdict = options.callback(
                    Status(member.epochs, now, self.net_of(i), member.number)
                )
        # Only True stops the run: `lambda status: file.write(...)` returns a number.
        is_true = isinstance(verdict, bool) or getattr(verdict, "dtype", None) == np.bool_
        if hosts.greatest(placement, is_true and bool(verdict)):
            member.stop("callback")
        if member.epochs == options.epochs:
            member.stop("epochs")

    def _check_clock(self, interrupted: bool) -> None:
        timeout = self.options.timeout
        is_late = timeout is not None and time.monotonic() - self.started >= timeout
        reason = _OUTSIDE_REASONS[hosts.greatest(self.engine.placement, 2 * interrupted or is_late)]
        if reason is not None:
            for member in self.members:
                member.stop(reason)
        if reason == "interrupted" and not interrupted:
            raise KeyboardInterrupt("Another host was interrupted.")

    def _show(self, progress: Progress, *, last: bool) -> None:
        member = max(self.members, key=lambda member: member.steps)
        each, epochs = member.plan.steps_per_epoch, self.options.epochs
        epoch, batch = divmod(max(0, member.steps - 1), each)
        is_whole = member.steps == member.epochs * each > 0
        loss = member.figures_at(member.epochs)["loss"] if is_whole else member.latest_loss
        where = f"epoch {epoch + 1}/{epochs}  batch {batch + 1}/{each}  loss {loss:.4g}"
        progress.show(member.steps / (each * epochs), where, member.rows, last=last)
