"""The state on the device, and the compiled calls that advance it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from mlpfit.base.types import AnyArray, Floats, Mask, PyTree
from mlpfit.core import settings
from mlpfit.core.model import dropout_rates, pack_models, with_dropout
from mlpfit.core.objectives import Batch, Objective
from mlpfit.core.optimizer_kinds import with_weights_moved
from mlpfit.core.packing import Packed, have_same_structure
from mlpfit.core.rule import UpdateRule
from mlpfit.core.units import TreeUnits
from mlpfit.core.update import State, check_rate_can_change, in_units
from mlpfit.kernel.choice import XLA
from mlpfit.training import chunk_size
from mlpfit.training.feed.feeds import Chunk
from mlpfit.training.feed.placement import Placement
from mlpfit.training.feed.timetable import Timetable
from mlpfit.training.kernels import kernel_for
from mlpfit.training.programs import ChunkResult, PackedState, programs_for

Result = TypeVar("Result")


class MemberStart(NamedTuple):
    """What one member of an engine starts from."""

    rule: UpdateRule
    models: PyTree
    """On the host."""
    units: TreeUnits
    key_data: AnyArray


class Engine:
    """The training state of one member, or of several `stacked` along a first axis.

    The methods that train only start the work, and leave the state as it is until their result is
    adopted. A state is never donated: going back to an earlier one is how a run stops on the very
    step that reached a target or diverged.
    """

    def __init__(
        self, starts: Sequence[MemberStart], placement: Placement, *, stacked: bool, threads: int
    ) -> None:
        """`threads` is the most that the CPU kernel may use."""
        self.placement = placement
        self.stacked = stacked
        self.rule = starts[0].rule
        """The first member's. The others' differ only in their numbers."""
        self._dropout, self._units = _own_dropout(starts[0]), starts[0].units
        self._kernel = kernel_for(self.rule, starts[0].models, placement, threads)
        self.kernel_name = self._kernel.instruction_set if self._kernel else XLA

        each = [_arguments_of(start) for start in starts]
        numbers, models, *rest = jax.tree.map(_stack, *each) if stacked else each[0]
        self._numbers: AnyArray = placement.put_all(numbers)
        self._weights = sum(array.size for array in models.arrays)
        self._programs = programs_for(
            _as_data(self.rule, self._dropout), models, placement, stacked, self._kernel
        )
        self.state: PackedState = self._programs.start(numbers, models, *rest)
        """It is replaced and never changed, so an earlier one can be kept and put back."""
        self._takes_new_rates = False
        """Whether the optimizer has been found to follow a change of its rate."""

    @property
    def objective(self) -> Objective:
        return self.rule.objective

    def use(self, rule: UpdateRule) -> None:
        """Go on with another rate. Only a schedule is compiled in."""
        if rule.lr != self.rule.lr:
            self.check_takes_new_rates()
        as_data = _as_data(rule, self._dropout)
        # A schedule that is set again may read other values than it did.
        has_new_schedule = list(map(id, rule.schedules)) != list(map(id, self.rule.schedules))
        if has_new_schedule or not have_same_structure(rule, self.rule):
            self._programs = programs_for(
                as_data, self.state.model, self.placement, self.stacked, self._kernel
            )
        self.rule = rule
        self._numbers = self.placement.put_all(_numbers_of(as_data))

    def check_takes_new_rates(self) -> None:
        if not self._takes_new_rates:
            with settings.for_running():
                check_rate_can_change(self.rule, self.state.model.fetch())
            self._takes_new_rates = True

    def restart(self, models: PyTree, units: TreeUnits) -> None:
        """Go on from other weights with a fresh optimizer. The count of updates carries on."""
        old, self._units = self.read_state(), units
        self.state = self._programs.start(
            *_arguments_of(MemberStart(self.rule, models, units, old.key))
        )
        self.write_state(self.read_state()._replace(step=old.step))

    def replace_models(self, models: PyTree, units: TreeUnits | None) -> None:
        """Go on from other weights with the same optimizer state, in new `units` if given."""
        if self._dropout:
            models = with_dropout(models, {})
        old, old_units = self.state.model, self._units
        if units is None:
            self.state = self.state._replace(
                model=jax.tree.map(self.placement.put, pack_models(models))
            )
        else:
            self.write_state(in_units(self.rule, self.read_state()._replace(model=models), units))
            self._units = units
        if not isinstance(self.rule.optimizer, str | Mapping):
            self._move_optimizers_weights(old, old_units)

    def capacities(self, timetable: Timetable, epochs: int) -> list[int]:
        """The steps to compile chunks for, if the run has to pause after that many epochs."""
        return chunk_size.capacities(timetable, epochs, self._weights, self.placement)

    def train(self, state: PackedState, chunk: Chunk, context: PyTree) -> ChunkResult:
        """`state` is the engine's own, or one that is still being computed from that."""
        result = self._run(self._programs.train, state, chunk, context)
        self._prefetch(result.measured)
        return result

    def step(self, batch: Batch, rows: int, context: PyTree) -> ChunkResult:
        """One update of a lone member, which also gives its figures by row."""
        real_rows = np.int32(rows) if self.objective.allows_padding else None  # It is an upload.
        result = self._programs.step(self._numbers, self.state, batch, real_rows, context)
        self._prefetch(result.measured)
        return result

    def steps(self, chunk: Chunk, context: PyTree) -> ChunkResult:
        """`train`, which also gives the figures by row."""
        return self._run(self._programs.steps, self.state, chunk, context)

    def adopt(self, result: ChunkResult, members: Mask | None = None) -> None:
        """Take on a result's state, for all members or for some."""
        new = result.state
        self.state = new if members is None else self.select(members, new, self.state)
        self.kernel_name = str(result.kernel)

    def score(self, state: PackedState, chunk: Chunk, context: PyTree) -> Packed:
        """The tallies of each batch, with no training."""
        tallies = self._run(self._programs.score, state, chunk, context)
        self._prefetch(tallies)
        return tallies

    def predictor(self) -> Callable[[Chunk], jax.Array]:
        """A lone member's model as it is now, compiled, on one of this host's devices."""
        model = jax.tree.map(lambda leaf: leaf.addressable_data(0), self.state.model)
        predict = partial(self._programs.predict, model)
        return lambda chunk: chunk.batches.lend(lambda arrays: predict(arrays["x"]))

    def models_on_device(self) -> PyTree:
        models = self._programs.unpack(self.state.model)
        if not self._dropout:
            return models
        layers = (
            replace(layer, dropout=self._dropout.get(i, 0)) for i, layer in enumerate(models.layers)
        )
        return replace(models, layers=tuple(layers))

    def fetch(self, packed: Packed) -> PyTree:
        """Wait for results, and give them on the host with a first axis of members, even of one."""
        tree = packed.fetch()
        return tree if self.stacked else jax.tree.map(lambda leaf: leaf[None], tree)

    def read_state(self) -> State:
        return self.state.fetch()

    def read_step(self) -> int:
        """A lone member's number of updates, without fetching the optimizer's state."""
        return int(self.state.fetch_step())

    def write_state(self, state: State) -> None:
        self.state = jax.tree.map(self.placement.put, PackedState.of(state))

    def select(self, chosen: Mask, new: PackedState, old: PackedState) -> PackedState:
        """The `new` state for the chosen members and the `old` for the rest."""
        if chosen.all():
            return new
        if not chosen.any():
            return old
        return self._programs.select(chosen, new, old)

    def _move_optimizers_weights(self, old: Packed, old_units: TreeUnits) -> None:
        """Move any copies of the weights in the optimizer's state as far as the weights have."""
        state = self.read_state()

        def fresh(models: Packed, units: TreeUnits) -> PyTree:
            started = self._programs.start(self._numbers, models, state.key, units)
            return in_units(self.rule, started.fetch(), self._units).opt_state

        before, after = fresh(old, old_units), fresh(self.state.model, self._units)
        opt_state = with_weights_moved(state.opt_state, before, after)
        self.write_state(state._replace(opt_state=opt_state))

    def _run(
        self, program: Callable[..., Result], state: PackedState, chunk: Chunk, context: PyTree
    ) -> Result:
        rows = chunk.rows if self.stacked else chunk.rows[0]
        return chunk.batches.lend(
            lambda arrays: program(self._numbers, state, arrays, rows, context)
        )

    def _prefetch(self, packed: Packed) -> None:
        if self.placement.accelerated:
            packed.prefetch()


def _arguments_of(start: MemberStart) -> tuple[Floats, Packed, AnyArray, TreeUnits]:
    dropout = _own_dropout(start)
    models = with_dropout(start.models, {}) if dropout else start.models
    numbers = _numbers_of(_as_data(start.rule, dropout))
    return numbers, pack_models(models), start.key_data, start.units


def _own_dropout(start: MemberStart) -> dict[int, Any]:
    """The rates that are moved from a lone model's layers to the rule."""
    return dropout_rates(start.models) if start.rule.objective.has_one_net else {}


def _as_data(rule: UpdateRule, dropout: dict[int, Any]) -> UpdateRule:
    """The rule as the programs take it, so that another dropout or decay compiles nothing."""
    return replace(rule.with_decay_as_number(), dropout=dropout | rule.dropout)


def _numbers_of(rule: UpdateRule) -> Floats:
    return np.array(jax.tree.leaves(rule), np.float32)


def _stack(*leaves: AnyArray) -> AnyArray:
    return np.stack(leaves)
