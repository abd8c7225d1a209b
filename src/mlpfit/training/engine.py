"""The state on the device, and the compiled calls that advance it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from mlpfit.base.errors import DivergedError, InputError, quote
from mlpfit.base.types import AnyArray, Indices, Mask, PyTree
from mlpfit.core import on_kernel, resting, settings
from mlpfit.core.loops import Batches, Epochs
from mlpfit.core.model import dropout_rates, models_in, with_dropout
from mlpfit.core.objectives import Batch, Part, Supervised, batch_length, figure_of
from mlpfit.core.optimizers import can_take_zeros, with_weights_moved
from mlpfit.core.packing import Packed, is_key
from mlpfit.core.padding import Architecture, padding_of
from mlpfit.core.rule import UpdateRule, of_part
from mlpfit.core.update import State, check_rate_can_change, in_units
from mlpfit.core.weights import TreeUnits, divided, layout_of_models, pack_models
from mlpfit.kernel.library import XLA, UnusedError
from mlpfit.kernel.xla import Kernel, explain_xla
from mlpfit.training.devices import Placement
from mlpfit.training.feed.feeds import Chunk
from mlpfit.training.feed.fields import Arrays
from mlpfit.training.nets import Snapshots, as_models, units_of
from mlpfit.training.programs import ChunkResult, OwnPrograms, Programs, programs_for
from mlpfit.training.states import PackedState, Packer, Work, flattened, stack

Result = TypeVar("Result")


class _StartArguments(NamedTuple):
    """What the program `start` makes a member's first state of."""

    numbers: AnyArray
    """The rule's, as one vector."""
    models: PyTree
    """On the host. Those of a stack are `Packed`."""
    key_data: AnyArray
    units: TreeUnits


class _Call(NamedTuple):
    """What a program is called with, beside the data."""

    programs: Programs
    numbers: AnyArray
    state: PackedState
    context: PyTree
    """The caller's, or the `Architecture` of a padded state."""


class HeldOut(NamedTuple):
    """The chunks of a validation, as every call of a run takes them."""

    batches: list[tuple[Batches, AnyArray]]
    """Each with its rows."""
    steps: list[AnyArray]
    width: int
    """That of the first."""


class Engine:
    """The training state of one member, or of several `stacked` along a first axis.

    The methods that train only start the work, and leave the state as it is until their result is
    adopted. A state is never donated: going back to an earlier one is how a run stops on the very
    step that reached a target or diverged. A state may be padded, so look at one only through
    `read` and `nets`.
    """

    def __init__(
        self,
        starts: Sequence[tuple[UpdateRule, PyTree, AnyArray]],
        placement: Placement,
        *,
        threads: int,
        stacked: bool = False,
        own_programs: OwnPrograms | None = None,
        takes_steps: bool = False,
    ) -> None:
        """`starts` has each member's rule, nets and key data. The kernel may use so many `threads`.

        Engines with the same `own_programs` trace a caller's functions only once. One that
        `takes_steps` is a `Trainer`'s, and keeps its state ready for many short calls.
        """
        self.placement, self.stacked, self._takes_steps = placement, stacked, takes_steps
        self.rule = starts[0][0]
        """The first member's rule. The others' differ only in their numbers."""
        models_of_each = [as_models(nets, rule.objective) for rule, nets, _ in starts]
        self.first_models = models_of_each[0]
        """The models that the first member started from, on the host."""
        self.kernel = _kernel_for(self.rule, self.first_models, placement, threads)
        self.kernel_name = self.kernel.instruction_set if self.kernel else XLA

        rule, arguments = self._arguments(starts[0], self.first_models)
        self._as_data, self._dropout, self._units = rule, rule.dropout, arguments.units
        self._own_programs = {} if own_programs is None else own_programs
        self._ready: dict[bool, tuple[Programs, AnyArray]] = {}
        """The programs and the rule's numbers, by whether they are for padded states."""
        may_pad = self.kernel and not stacked and _suits_padding(rule)
        padding = padding_of(arguments.models) if may_pad else None
        self._packer = Packer(placement, padding)
        self._like = arguments.models
        """The first member's models, as the programs take them."""
        sizes = [leaf.size for leaf in jax.tree.leaves(arguments.models)]
        self.weights = padding.capacity() if padding else len(starts) * sum(sizes)
        """The number of weights that a step updates, in all members together."""
        if stacked:
            others = map(self._arguments, starts[1:], models_of_each[1:])
            arguments = _stacked([arguments, *(own for _, own in others)])
        self._numbers = placement.put_all(arguments.numbers)
        self.state = self._start(arguments)
        """It is replaced and never changed, so an earlier one can be kept and put back."""
        self._snapshots: Snapshots | None = None
        self._takes_new_rates: set[Part] = set()
        """The parts whose optimizers have been found to follow a change of rate."""

    def for_another(self, start: tuple[UpdateRule, PyTree, AnyArray]) -> "Engine | None":
        """A lone engine's twin, for nets that differ only in their weights. It is quicker to make.

        None if the rule differs in more than its numbers.
        """
        rule, arguments = self._arguments(start, as_models(start[1], start[0].objective))
        structure: Any = jax.tree.structure(rule)
        if structure != jax.tree.structure(self._as_data):
            return None
        twin = copy(self)
        twin._go_on_with(start[0], rule)  # noqa: SLF001
        twin.state = twin._start(arguments)  # noqa: SLF001
        return twin

    def _go_on_with(self, rule: UpdateRule, as_data: UpdateRule) -> None:
        """The same programs, with other numbers."""
        self.rule, self._as_data, self._dropout = rule, as_data, as_data.dropout
        self._numbers = self.placement.put_all(_numbers_of(as_data))
        ready = list(self._ready.items())
        self._ready = {padded: (own, self._numbers_for(padded)) for padded, (own, _) in ready}

    def _arguments(
        self, start: tuple[UpdateRule, PyTree, AnyArray], models: PyTree
    ) -> tuple[UpdateRule, _StartArguments]:
        """The rule as the programs take it, and what a member's state is started from.

        A loss's net hands its rates of dropout to the rule, so that other rates compile nothing.
        """
        (rule, nets, key_data), placement = start, self.placement
        units = units_of(nets)
        if placement.spans_hosts:
            placement.require_same(weights=sum(leaf.size for leaf in jax.tree.leaves(models)))
            models, key_data, units = placement.from_first((models, key_data, units))
        dropout = dropout_rates(models) if isinstance(rule.objective, Supervised) else {}
        if dropout:
            models = with_dropout(models, {})
        rule = replace(rule.with_numbers_as_data(), dropout=dropout | rule.dropout)
        return rule, _StartArguments(_numbers_of(rule), models, key_data, units)

    def _start(self, arguments: _StartArguments) -> PackedState:
        """A fresh state. If it is simple, it is made on the host, and nothing is compiled."""
        numbers, models, key_data, units = arguments
        is_simple = self.rule.first_moment is not None and not units.each
        if self.placement.accelerated or self.stacked or not is_simple:
            packed = models if self.stacked else pack_models(models)
            return self._programs(padded=False)[0].start(numbers, packed, key_data, units)
        padding = self._packer.padding
        programs, numbers = self._programs(padded=padding is not None)
        packed = padding.packed(models, padding.capacity()) if padding else pack_models(models)
        return self.placement.keep(programs.start_on_host(numbers, packed, key_data))

    def _programs(self, *, padded: bool) -> tuple[Programs, AnyArray]:
        if padded not in self._ready:
            padding = self._packer.padding
            shared = padding.ends if padded and padding else layout_of_models(self._like)
            kind = self.weights, self.placement, self.stacked, self.kernel, self._own_programs
            rule = self._rule_for(padded)
            programs = programs_for(
                rule, shared, *kind, takes_steps=self._takes_steps, has_dropout=bool(self._dropout)
            )
            self._ready[padded] = programs, self._numbers_for(padded)
        return self._ready[padded]

    def _rule_for(self, padded: bool) -> UpdateRule:
        """A padded net's rates of dropout are in its `Architecture`."""
        return replace(self._as_data, dropout={}) if padded and self._dropout else self._as_data

    def _numbers_for(self, padded: bool) -> AnyArray:
        return _numbers_of(self._rule_for(padded)) if padded and self._dropout else self._numbers

    def _call_for(self, work: Work, state: PackedState, rows: int, context: PyTree) -> _Call:
        architecture = None
        if kernel := self.kernel:
            kernel = kernel.from_rest() if work == "step" else kernel
            state, architecture = self._packer.for_call(state, work, kernel, rows, self._dropout)
        programs, numbers = self._programs(padded=architecture is not None)
        return _Call(programs, numbers, state, architecture or context)

    def train(
        self,
        state: PackedState,
        chunk: Chunk,
        steps: Indices,
        context: PyTree,
        by_row: bool = False,
        validation: tuple[HeldOut, Epochs] | None = None,
    ) -> ChunkResult:
        """Start on the first `steps` of each member, from the engine's state or a later one.

        `by_row` keeps the residuals, and the metrics that have a value for each row. With
        `validation`, those rows are scored at the end of each of those epochs.
        """
        call = self._call_for("steps" if by_row else "train", state, chunk.width, context)
        program: Callable[..., ChunkResult] = call.programs.steps if by_row else call.programs.train
        if validation:
            held_out, epochs = validation
            if isinstance(call.context, Architecture):  # For other rows, and with no dropout.
                context = self._call_for("score", call.state, held_out.width, context).context
            more = held_out.batches, [(count, context) for count in held_out.steps], epochs

            def program(*arguments: PyTree) -> ChunkResult:
                return call.programs.validate(*arguments, *more)

        result = self._on_chunk(program, call, chunk, chunk.rows_within(steps))
        self._prefetch(result.measured, result.scores)
        return result

    def can_validate(self, width: int, held_out_width: int) -> bool:
        """Whether one call can train on batches of one width, and score those of the other."""
        padding, kernel = self._packer.padding, self.kernel
        if padding and kernel and padding.architecture(kernel, width, self._dropout):
            return padding.architecture(kernel, held_out_width, {}) is not None
        return not self.placement.needs_fixed_loops

    def step(self, batch: Batch, rows: int, context: PyTree) -> ChunkResult:
        """Start one update of a lone member, which also gives its figures by row."""
        width = batch_length(batch)
        programs, numbers, state, context = self._call_for("step", self.state, width, context)
        result = programs.step(numbers, state, batch, self._real(rows), context)
        self._prefetch(result.measured)
        return result

    def step_again(
        self, batch: Batch, rows: int, state: PackedState
    ) -> Callable[[Iterable[AnyArray]], ChunkResult | None]:
        """A quicker `step` with no context, for the leaves of batches like one that gave `state`.

        It gives None unless the programs are the same, and the layouts are the very ones of that
        state. A program gives all its results the same, and those then have the same dtypes too.
        """
        programs, numbers, state, architecture = self._call_for(
            "step", state, batch_length(batch), None
        )
        call = programs.step.again(numbers, state, batch, self._real(rows), architecture)
        of_model, of_rest, padded = state.model.layout, state.rest.layout, architecture is not None
        constants = self.placement.put_tree(jax.tree.leaves((self._real(rows), architecture)))

        def step(fields: Iterable[AnyArray]) -> ChunkResult | None:
            (model, rest), (now, numbers) = self.state, self._programs(padded=padded)
            if model.layout is not of_model or rest.layout is not of_rest or now is not programs:
                return None
            result = call(numbers, *model.arrays, *rest.arrays, *fields, *constants)
            if result:
                self._prefetch(result.measured)
            return result

        return step

    def _real(self, rows: int) -> np.int32 | None:
        """The number of rows is an upload, so it is left out where there is no padding."""
        return np.int32(rows) if self.rule.objective.allows_padding else None

    def score(self, state: PackedState, chunk: Chunk, context: PyTree) -> Packed:
        """Start on the tallies of each batch, with no training."""
        call = self._call_for("score", state, chunk.width, context)
        tallies = self._on_chunk(call.programs.score, call, chunk, chunk.rows)
        self._prefetch(tallies)
        return tallies

    def predictor(self) -> Callable[[Chunk], jax.Array]:
        """A lone member's model as it is now, compiled, on one of this host's devices."""
        model = jax.tree.map(lambda leaf: leaf.addressable_data(0), self.state.model)
        predict = partial(self._programs(padded=False)[0].predict, model)
        return lambda chunk: chunk.lend(lambda arrays: predict(arrays["x"]))

    def _on_chunk(
        self, program: Callable[..., Result], call: _Call, chunk: Chunk, rows: Indices
    ) -> Result:
        (_, numbers, state, context), rows = call, rows if self.stacked else rows[0]
        return chunk.lend(lambda arrays: program(numbers, state, arrays, rows, context))

    def _prefetch(self, *results: Packed | None) -> None:
        """Have results sent to the host as soon as they are ready."""
        if self.placement.accelerated:
            for array in jax.tree.leaves(results):
                array.copy_to_host_async()

    def fetch(self, packed: Packed) -> PyTree:
        """Wait for results, and give them on the host with a first axis of members, even of one."""
        tree = packed.fetch()
        return tree if self.stacked else jax.tree.map(lambda leaf: leaf[None], tree)

    def adopt(self, result: ChunkResult, members: Mask | None = None) -> None:
        """Take on a result's state, for all members or for some."""
        new = result.state
        self.state = new if members is None else self.select(members, new, self.state)
        self.kernel_name = str(result.kernel)

    def select(self, chosen: Mask, new: PackedState, old: PackedState) -> PackedState:
        """The `new` state for the chosen members and the `old` for the rest."""
        if chosen.all():
            return new
        if not chosen.any():
            return old
        return self._programs(padded=False)[0].select(chosen, new, old)

    def finite_steps(
        self, replay: Callable[[Indices], ChunkResult], steps: Indices, was_finite: Mask
    ) -> Indices:
        """How many of its `steps` each member can take before it diverges, found by bisection."""
        good, bad = np.where(was_finite, steps, 0), steps
        while (bad - good > 1).any():
            middle = (good + bad) // 2
            _, is_finite = self.fetch(replay(middle).measured)
            good = np.where(is_finite, middle, good)
            bad = np.where(is_finite, bad, middle)
        return good

    def blamed_parts(self, failed: ChunkResult, member: int = 0) -> str:
        """Words that name the parts which went wrong in a result's last step, if it has parts."""
        tree, (opt_state, *_), (stats, _) = map(self.fetch, (*failed.state, failed.measured))
        if type(tree) is not dict:
            return ""
        trained, takes_turns = self.rule.trained_parts(tree), None not in self.rule.objective.parts

        def is_sound(part: str) -> bool:
            own = opt_state[part] if part in trained else ()
            # An optimizer's scalars may start at infinity. Here they have an axis of members.
            moments = [a for a in jax.tree.leaves(own) if a.ndim > 1]
            loss = stats.tallies.get(figure_of(part, "loss")) if takes_turns else None
            arrays = (a for a in jax.tree.leaves((tree[part], moments, loss)) if not is_key(a))
            return all(np.isfinite(array[member]).all() for array in arrays)

        moving = (part for part in trained or tree if part not in self.rule.target_names)
        blamed = [part for part in moving if not is_sound(part)]
        if takes_turns:
            blamed = blamed[:1]  # The parts after it have only caught its NaN.
        still = (part for part in self.rule.still_parts(tree) if part not in self.rule.target_names)
        blamed += [part for part in still if part not in blamed and not is_sound(part)]
        if not blamed:
            return ""
        return f", in the part{'s' if len(blamed) > 1 else ''} {', '.join(map(quote, blamed))}"

    def nets(self, like: PyTree, state: PackedState, member: int = 0) -> PyTree:
        """A member's nets in this state, with the layers and names of `like`."""
        snapshots, layout = self._snapshots, self._packer.models_in(state).layout
        if snapshots is None or not snapshots.are_for(like, layout):
            snapshots = self._snapshots = Snapshots(like, layout)
        vectors = self._packer.vectors_of(state)
        return snapshots([vector[member] for vector in vectors] if self.stacked else vectors)

    def flattened(self, state: PackedState) -> list[Arrays]:
        """Each member's state, as `refilled` takes it, in this process or another."""
        found = self.read(state)
        if not self.stacked:
            return [flattened(found)]
        return [flattened(jax.tree.map(itemgetter(i), found)) for i in range(len(found.step))]

    def refilled(self, each: Sequence[Arrays | None]) -> PackedState:
        """A new engine's state, but with these numbers for the members that have any."""
        return self._packer.refilled(self.state, each)

    # The rest is for a trainer's lone member, between its calls.

    def read(self, state: PackedState) -> State:
        """On the host, and with no padding."""
        return self._packer.read(state)

    def models_on_device(self) -> PyTree:
        if self._packer.capacity_of(self.state):
            models = self.placement.put_tree(self._packer.models_in(self.state).fetch())
        else:
            models = self._programs(padded=False)[0].unpack(self.state.model)
        if not self._dropout:
            return models
        layers = (
            replace(layer, dropout=self._dropout.get(i, 0)) for i, layer in enumerate(models.layers)
        )
        return replace(models, layers=tuple(layers))

    def snapshot(self) -> tuple[PackedState, TreeUnits]:
        return self.state, self._units

    def go_back_to(self, snapshot: tuple[PackedState, TreeUnits]) -> None:
        self.state, self._units = snapshot

    def write_state(self, state: State) -> None:
        """The next call pads it, if it is to be padded."""
        self.state = self._packer.pack(state)

    def use(self, rule: UpdateRule) -> None:
        """Go on with another rate. Only a schedule is compiled in."""
        self.check_takes_new_rates(lambda own: of_part(rule.lr, own) != of_part(self.rule.lr, own))
        as_data = replace(rule.with_numbers_as_data(), dropout=self._dropout)
        structure: Any = jax.tree.structure(rule)
        # A schedule that is set again may read other values than it did.
        has_new_schedule = list(map(id, rule.schedules)) != list(map(id, self.rule.schedules))
        if has_new_schedule or structure != jax.tree.structure(self.rule):
            self._own_programs, self._ready = {}, {}
        self._go_on_with(rule, as_data)

    def check_takes_new_rates(self, changes: Callable[[Part], bool]) -> None:
        """Refuse a new rate for a part that `changes`, unless its optimizer would follow it."""
        parts: Sequence[Part] = self.rule.trained_parts(self._like) or [None]
        if unchecked := set(filter(changes, parts)) - self._takes_new_rates:
            with settings.for_running():
                models = self._packer.models_in(self.state).fetch()
                check_rate_can_change(self.rule, models, unchecked.__contains__)
            self._takes_new_rates |= unchecked

    def restart(self, nets: PyTree) -> None:
        """Go on from other nets with a fresh optimizer. The count of updates carries on."""
        old = self.read(self.state)
        models = as_models(nets, self.rule.objective)
        _, arguments = self._arguments((self.rule, nets, old.key), models)
        self._units = arguments.units
        self.write_state(self.read(self._start(arguments))._replace(step=old.step))

    def set_apart(self, part: str) -> None:
        """See to it that a part's optimizer state is its own, so that it can be restarted."""
        rule = self.rule
        trained = replace(rule, was_divided=True).trained_parts(self._like)
        if rule.is_divided or part not in trained or trained == [part]:
            return
        if not rule.is_elementwise:
            raise InputError(
                f"{quote(part)} cannot be reset alone, as one optimizer sees it together with "
                "other parts. Give each part its own from the start, with a dict as optimizer or "
                "as objective."
            )
        self.divide()

    def divide(self) -> None:
        """Give each part its own optimizer state. That changes no update if it `is_elementwise`."""
        old = self.read(self.state)
        self.rule = replace(self.rule, was_divided=True)
        self._as_data, self._ready = replace(self._as_data, was_divided=True), {}
        fresh = self._fresh(old.model, old.key, self._units).opt_state
        self.write_state(old._replace(opt_state=divided(old.model, old.opt_state, fresh)))

    def restart_part(self, part: str) -> None:
        """Go on with a fresh optimizer for a part that has been `set_apart`, if it is trained."""
        state = self.read(self.state)
        if part in self.rule.still_parts(state.model):
            return
        opt_state = self._fresh(state.model, state.key, self._units).opt_state
        if self.rule.is_divided:
            own = {key: opt_state[key] for key in {part, resting.latest_of(part)} & set(opt_state)}
            opt_state = state.opt_state | own
        self.write_state(state._replace(opt_state=opt_state))

    def _fresh(self, models: PyTree, key_data: AnyArray, units: TreeUnits) -> State:
        """The state that would start from these, on the host."""
        return self.read(self._start(_StartArguments(self._numbers, models, key_data, units)))

    def replace_models(self, models: PyTree, units: TreeUnits | None) -> None:
        """Go on from other weights with the same optimizer state, in new `units` if given."""
        if self._dropout:
            models = with_dropout(models, {})
        old, old_units = self.state.model, self._units
        if units is None:
            self.state = self._packer.with_models(self.state, models)
        else:
            state = self.read(self.state)._replace(model=models)
            self.write_state(in_units(self.rule, state, units))
            self._units = units
        if all(isinstance(own, str | Mapping) for own in self.rule.optimizers.values()):
            return
        # One of optax's may keep copies of the weights, which must move as far as the weights have.
        state = self.state.fetch()

        def fresh(models: PyTree, units: TreeUnits) -> PyTree:
            return in_units(self.rule, self._fresh(models, state.key, units), self._units).opt_state

        before, after = fresh(old.fetch(), old_units), fresh(state.model, self._units)
        opt_state = with_weights_moved(state.opt_state, before, after)
        self.write_state(state._replace(opt_state=opt_state))


def diverged(what_happened: str, updates: int) -> DivergedError:
    """The error for a lone member, whose last finite state is after so many updates."""
    advice = "The trainer keeps its last finite state. Try a lower lr, clip_norm, or scaled data."
    if updates == 0:
        advice = (
            "No update had been made yet, so look for the cause in the size of the data, or in the "
            "loss or its gradient: 0 times -inf, say, or the logarithm or square root of 0."
        )
    return DivergedError(f"{what_happened}. {advice}")


def _stacked(each: list[_StartArguments]) -> _StartArguments:
    """With the models packed. The layout is worked out once, as it is the same for all."""
    layout = layout_of_models(each[0].models)
    packed = (own._replace(models=Packed(layout.join(own.models), layout)) for own in each)
    stacked: _StartArguments = stack(list(packed))
    return stacked


def _suits_padding(rule: UpdateRule) -> bool:
    optimizer: Any = rule.optimizer
    is_plain = isinstance(rule.objective, Supervised) and rule.is_elementwise
    return is_plain and can_take_zeros(optimizer)


def _kernel_for(
    rule: UpdateRule, models: PyTree, placement: Placement, threads: int
) -> Kernel | None:
    """None stands for XLA, and then the reason is logged."""
    each = (on_kernel.largest_layer(own.layers, own.sizes[0]) for own in models_in(models))
    largest = max(each, default=0)
    if placement.accelerated or len(placement.devices) > 1:
        explain_xla("the kernel is for one CPU device")
    elif rule.precision == "bfloat16":
        explain_xla("the kernel computes in float32, not bfloat16")
    elif not largest:
        explain_xla("the kernel cannot compute these layers (a softmax must be at the very end)")
    else:
        try:
            return Kernel.choose(threads, largest)
        except UnusedError as reason:
            explain_xla(reason)
    return None


def _numbers_of(rule: UpdateRule) -> AnyArray:
    """All the leaves of a rule as one vector, which `Programs` cuts up again."""
    leaves = jax.tree.leaves(rule)
    if all(isinstance(leaf, float) for leaf in leaves):
        return np.array(leaves, np.float32)
    return np.concatenate(leaves, axis=None, dtype=np.float32)
