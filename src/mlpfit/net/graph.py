"""What a layer computes, as a sequence of a few operations.

This is the only place that knows what the options of a `Dense` mean for its outputs. NumPy, Flax,
the kernel and every writer interpret the operations, and refuse one that they do not know. So a
new option cannot be left out of an export in silence.

>>> lower([Dense(2, "relu", residual=True)])[1:]
(Affine(layer=0, units=2, use_bias=True), Activation(layer=0, spec='relu'), Join(layer=0))
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from mlpfit.base.errors import InputError
from mlpfit.base.types import Floats
from mlpfit.base.vocabulary import Spec, name_of
from mlpfit.net.activations import ACTIVATIONS
from mlpfit.net.dense import MAX_LAYERS, Dense, layer_label


@dataclass(frozen=True)
class Operation:
    """One step from a row of values to the next."""

    layer: int
    """The number of the layer that asks for it."""

    def describe(self) -> str:
        """What a message says of that layer."""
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

    @cached_property
    def in_numpy(self) -> Callable[[Floats], Floats]:
        return ACTIVATIONS.bind(self.spec)

    def describe(self) -> str:
        return f"has activation {self.spec!r}"


@dataclass(frozen=True)
class Dropout(Operation):
    """Setting a random share of the values to zero, and scaling up the rest. Only in training."""

    rate: float

    def describe(self) -> str:
        return "has dropout"


@dataclass(frozen=True)
class Fork(Operation):
    """Setting the values aside, unchanged, for the `Join` of the same layer."""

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
    return tuple(
        operation
        for i, layer in enumerate(layers)
        for operation in lower_layer(i, layer, training=training)
    )


def lower_layer(i: int, layer: Dense, *, training: bool) -> Iterator[Operation]:
    """The operations of the layer with number `i`."""
    if layer.residual:
        yield Fork(i)
    yield Affine(i, layer.units, layer.use_bias)
    if layer.activation != "linear":
        yield Activation(i, layer.activation)
    if layer.dropout and training:
        yield Dropout(i, layer.dropout)
    if layer.residual:
        yield Join(i)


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
                raise InputError(
                    f"layers[{operation.layer}] is residual, so its {forked[operation.layer]} "
                    f"inputs and {width} units must be equal in number."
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
