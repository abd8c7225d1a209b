"""What a layer computes, as a sequence of a few operations.

This is the only place that knows what the options of a `Dense` mean for its outputs. NumPy, Flax,
the kernel and every writer interpret the operations, and refuse one that they do not know. So a
new option cannot be left out of an export in silence.

>>> lower([Dense(2, "relu", residual=True)])[1:]
(Affine(layer=0, units=2, use_bias=True), Activation(layer=0, spec='relu'), Join(layer=0))
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from mlpfit.base.checks import Spec, name_of
from mlpfit.base.errors import InputError
from mlpfit.base.types import Floats
from mlpfit.net.activations import ACTIVATIONS, NORMS
from mlpfit.net.dense import MAX_LAYERS, Dense, layer_label


@dataclass(frozen=True)
class Operation:
    """One step from a row of values to the next."""

    layer: int
    """The number of the layer that asks for it."""

    def describe(self) -> str:
        """What a message says of the layer that asks for this operation."""
        return f"needs the operation {type(self).__name__}"


@dataclass(frozen=True)
class Affine(Operation):
    """`x @ kernel + bias`, with the layer's weights. Every layer has exactly one."""

    units: int
    use_bias: bool


@dataclass(frozen=True)
class Activation(Operation):
    """An activation. It is never `linear`, for which a layer has no operation."""

    spec: Spec

    @property
    def name(self) -> str:
        return name_of(self.spec)

    @property
    def arguments(self) -> dict[str, float]:
        return ACTIVATIONS.arguments(self.spec)

    @property
    def mixes_values(self) -> bool:
        """Whether a value's result depends on the others in its row."""
        return self.name in ("softmax", "log_softmax")

    @cached_property
    def in_numpy(self) -> Callable[[Floats], Floats]:
        return ACTIVATIONS.bind(self.spec)

    def describe(self) -> str:
        return f"has activation {self.spec!r}"


@dataclass(frozen=True)
class Norm(Operation):
    """Normalizing each row by itself, and then applying a gain, and an offset if it `centres`."""

    role: str
    """The option that asks for it: "pre_norm" or "norm"."""
    spec: Spec

    @property
    def centres(self) -> bool:
        """Whether it takes the row's mean off. A layer norm does, and an RMS norm does not."""
        return name_of(self.spec) == "layer"

    @property
    def epsilon(self) -> float:
        return NORMS.arguments(self.spec)["epsilon"]

    @cached_property
    def in_numpy(self) -> Callable[[Floats], Floats]:
        return NORMS.bind(self.spec)

    def width(self, inputs: int, layer: Dense) -> int:
        """The number of values in its rows, if its layer has these inputs."""
        return inputs if self.role == "pre_norm" else layer.units

    def describe(self) -> str:
        return f"has {self.role} {self.spec!r}"


@dataclass(frozen=True)
class Dropout(Operation):
    """Setting a random share of the values to zero, and scaling up the rest. Only in training."""

    rate: float

    def describe(self) -> str:
        return "has dropout"


@dataclass(frozen=True)
class Fork(Operation):
    """Setting the values aside, unchanged, for the `Join` of the same layer.

    Where a link spans several layers, it stands before the first of them.
    """

    def describe(self) -> str:
        return "is residual"


@dataclass(frozen=True)
class Join(Operation):
    """Adding the values that the `Fork` of the same layer set aside."""

    def describe(self) -> str:
        return "is residual"


Graph = tuple[Operation, ...]


def lower(layers: Sequence[Dense], *, training: bool = False) -> Graph:
    """The operations of a stack of layers, in the order that they run."""
    forks = defaultdict(list)
    for i, layer in enumerate(layers):
        if layer.residual > i + 1:
            raise InputError(
                f"{layer_label(i, layer)} has residual={layer.residual}, but its link can span at "
                f"most {i + 1}: itself and the layers before it."
            )
        if layer.residual:
            forks[i + 1 - layer.residual].append(Fork(i))
    return tuple(
        operation
        for i, layer in enumerate(layers)
        for operation in (*forks[i], *lower_layer(i, layer, training=training))
    )


def lower_layer(i: int, layer: Dense, *, training: bool) -> Iterator[Operation]:
    """The operations of the layer with number `i`, but for the `Fork` of its link."""
    if layer.pre_norm:
        yield Norm(i, "pre_norm", layer.pre_norm)
    yield Affine(i, layer.units, layer.use_bias)
    if layer.norm:
        yield Norm(i, "norm", layer.norm)
    if layer.activation != "linear":
        yield Activation(i, layer.activation)
    if layer.dropout and training:
        yield Dropout(i, layer.dropout)
    if layer.residual:
        yield Join(i)


def norms_of(i: int, layer: Dense) -> list[Norm]:
    """The norms of the layer with number `i`, in the order that they run."""
    if not (layer.pre_norm or layer.norm):
        return []
    return [step for step in lower_layer(i, layer, training=False) if isinstance(step, Norm)]


def check_widths(inputs: int, layers: Sequence[Dense]) -> None:
    """Refuse layers that cannot follow one another."""
    if not 1 <= len(layers) <= MAX_LAYERS:
        raise InputError(f"A net needs from 1 to {MAX_LAYERS} layers, but has {len(layers)}.")
    width, forked = inputs, {}
    for operation in lower(layers):
        match operation:
            case Affine():
                width = operation.units
            case Fork():
                forked[operation.layer] = width
            case Join() if forked[operation.layer] != width:
                raise _misfit(operation.layer, inputs, layers)


def _misfit(i: int, inputs: int, layers: Sequence[Dense]) -> InputError:
    """The error for a link between different widths."""
    layer, widths = layers[i], [inputs, *(layer.units for layer in layers[:i])]
    start = i + 1 - layer.residual
    fitting = [i + 1 - j for j, width in enumerate(widths) if width == layer.units]
    source = f"its {widths[start]} inputs"
    if start < i:
        source = f"the {widths[start]} inputs of layers[{start}]"
    or_length = f", or residual={fitting[-1]}" if fitting else ""
    return InputError(
        f"layers[{i}] is residual, so {source} and its {layer.units} units must be equal in "
        f"number. Give it {widths[start]} units{or_length}."
    )


def refusal(operation: Operation, layers: Sequence[Dense], who: str) -> InputError:
    """The error of an interpreter that has met an operation which it cannot do."""
    return InputError(f"{_blame(operation, layers)}, which {who} cannot compute.")


def starts_with_affine(layers: Sequence[Dense]) -> bool:
    """Whether the inputs meet only the first weights, which can then absorb a change of units."""
    return isinstance(lower(layers)[0], Affine)


def ends_with_affine(layers: Sequence[Dense]) -> bool:
    """Whether the outputs come straight from the last weights."""
    return isinstance(lower(layers)[-1], Affine)


def keeps_outputs_apart(layers: Sequence[Dense]) -> bool:
    """Whether each output depends on only its own column of the last weights."""
    *_, before, last = None, *lower(layers)
    if isinstance(last, Activation) and not last.mixes_values:
        return isinstance(before, Affine)
    return isinstance(last, Affine)


def needs_version_2(layers: Sequence[Dense]) -> bool:
    """Whether the layers have anything that a reader of MlpJson's version 1 does not know."""
    return any(
        layer.norm or layer.pre_norm or layer.residual > 1 or layer.activation == "sin"
        for layer in layers
    )


def last_activation(layers: Sequence[Dense]) -> str | None:
    """The name of the activation that gives the outputs. None if something else follows it."""
    last = lower(layers)[-1]
    if isinstance(last, Activation):
        return last.name
    return "linear" if layers[-1].activation == "linear" else None


def difference_from_bare(layers: Sequence[Dense], activations: Sequence[Spec]) -> str | None:
    """In words, the first way in which the layers are not just weights and these activations."""
    for i, (layer, activation) in enumerate(zip(layers, activations, strict=True)):
        wanted: list[Operation] = [Affine(i, layer.units, layer.use_bias)]
        if activation != "linear":
            wanted.append(Activation(i, activation))
        for found, expected in zip_longest(lower_layer(i, layer, training=False), wanted):
            if found != expected:
                return _blame(found or Activation(i, "linear"), layers)
    return None


def _blame(operation: Operation, layers: Sequence[Dense]) -> str:
    return f"{layer_label(operation.layer, layers[operation.layer])} {operation.describe()}"
