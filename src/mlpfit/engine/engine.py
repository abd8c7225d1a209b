"""The state on the device, and the compiled calls that advance it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from mlpfit.base.types import Indices
from mlpfit.core.learning import Learner, State
from mlpfit.core.objectives import Supervised
from mlpfit.core.packing import Packed, pack
from mlpfit.data.batching import Plan
from mlpfit.data.feeds import Load
from mlpfit.data.placement import Placement
from mlpfit.engine.kernels import kernel_for
from mlpfit.engine.programs import Outcome, PackedState, programs_for
from mlpfit.kernel.choice import XLA

# A chunk should stay in the cache and end in well under a second, for Ctrl-C and time limits.
_CPU_CHUNK_BYTES, _CPU_CHUNK_FLOPS, _CPU_CHUNK_STEPS = 2**23, 2e10, 1024
_DEVICE_CHUNK_BYTES, _DEVICE_CHUNK_FLOPS = 2**28, 1e12


class Engine:
    """One member, or several `stacked` along a first axis.

    Either way, what it takes from the host and gives back has one entry for each member, so the
    loop that drives it need not know which. A state is never donated: going back to an earlier
    one is how a run stops on the very step that reached a target or diverged.
    """

    def __init__(
        self,
        starts: Sequence[tuple[Learner, Any, Any]],
        placement: Placement,
        *,
        stacked: bool,
        threads: int,
    ) -> None:
        """Each member starts from a learner, a tree of models on the host, and key data.

        `threads` is the most that the CPU kernel may use.
        """
        self.placement, self.stacked, self.members = placement, stacked, len(starts)
        self.learner = starts[0][0]
        each = [(_numbers(learner), pack(models), key) for learner, models, key in starts]
        self.numbers, models, key = jax.tree.map(_stack, *each) if stacked else each[0]
        self._weights = sum(array.size for array in models.arrays)
        self._kernel = kernel_for(self.learner, starts[0][1], placement, threads)
        self.kernel_name = self._kernel.instruction_set if self._kernel else XLA
        self.programs = programs_for(self.learner, models, placement, stacked, self._kernel)
        self.state: PackedState = self.programs.start(self.numbers, models, key)

    @property
    def is_padded(self) -> bool:
        return isinstance(self.learner._objective, Supervised)

    def use(self, learner: Learner) -> None:
        if callable(learner._lr) or callable(self.learner._lr):
            self.programs = programs_for(
                learner, self.state.model, self.placement, self.stacked, self._kernel
            )
        self.learner, self.numbers = learner, _numbers(learner)

    def capacity(self, plans: Sequence[Plan], epochs: int) -> int:
        """The steps to compile a chunk for, if the run has to pause after that many epochs."""
        width, fields = plans[0].width, plans[0].data.fields.values()
        size = max(1, self.members * width * sum(field.row_bytes for field in fields))
        flops = self._weights * (6 * width + 100)  # The update is bound by memory, not arithmetic.
        most = min(_CPU_CHUNK_BYTES / size, _CPU_CHUNK_FLOPS / flops, _CPU_CHUNK_STEPS)
        if self.placement.accelerated:
            most = min(_DEVICE_CHUNK_BYTES / size, _DEVICE_CHUNK_FLOPS / flops)
        if self.placement.accelerated or self.stacked:
            # A fixed loop pays for its empty steps too, so it comes in three lengths.
            steps = epochs * max(plan.steps_per_epoch for plan in plans)
            most = min(most, 4 if steps <= 12 else 32 if steps < 1024 else 128)
        return max(1, int(most))

    def train(self, load: Load, context: Any) -> Outcome:
        """Start on a chunk. The engine's state stays as it is."""
        return self._call(self.programs.train, load, context)

    def adopt(self, outcome: Outcome) -> None:
        self.state, self.kernel_name = outcome.state, str(outcome.kernel)

    def score(self, load: Load, context: Any) -> Packed:
        return self._call(self.programs.score, load, context)

    def fetch(self, packed: Packed) -> Any:
        """Wait for results, and give them on the host with a first axis of members."""
        return packed.fetch() if self.stacked else jax.tree.map(lambda v: v[None], packed.fetch())

    def read_state(self) -> State:
        return State(self.state.model.fetch(), *self.state.rest.fetch())

    def write_state(self, state: State) -> None:
        self.state = jax.tree.map(self.placement.put, PackedState.of(state))

    def select(self, chosen: Any, new: PackedState, old: PackedState) -> PackedState:
        """The `new` state for the chosen members and the `old` for the rest."""
        if chosen.all() or not chosen.any():
            return new if chosen.any() else old
        return self.programs.select(chosen, new, old)

    def _call(self, program: Callable[..., Any], load: Load, context: Any) -> Any:
        rows = load.rows if self.stacked else load.rows[0]
        return program(self.numbers, self.state, load.batches, rows, context)


def _numbers(learner: Learner) -> Any:
    return np.array(jax.tree.leaves(learner), np.float32)


def _stack(*leaves: Any) -> Any:
    return np.stack(leaves)


def first_steps(load: Load, steps: Indices) -> Load:
    """The load with only the first `steps` of each member left in it."""
    return load._replace(rows=load.rows * (np.arange(load.rows.shape[1]) < steps[:, None]))


def finite_steps(stays_finite: Callable[[Indices], Any], steps: Indices, finite: Any) -> Indices:
    """How many of its `steps` each member can take before it diverges, found by bisection."""
    good, bad = np.where(finite, steps, 0), steps
    while (bad - good > 1).any():
        middle = (good + bad) // 2
        finite = stays_finite(middle)
        good, bad = np.where(finite, middle, good), np.where(finite, bad, middle)
    return good
