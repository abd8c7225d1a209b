"""Adding layers to a net's contents, and cutting or reordering its inputs and outputs."""

import operator
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.functions import blaming
from mlpfit.base.types import AnyArray, ArrayLike
from mlpfit.encoding.columns import Targets
from mlpfit.encoding.encoding import Encoding
from mlpfit.encoding.errors import Errors
from mlpfit.encoding.frames import FrameNames
from mlpfit.encoding.records import Keys
from mlpfit.encoding.scaling import MAX_FOLDED_OFFSET, Scaling, Units
from mlpfit.net import graph, mlpjson
from mlpfit.net.dense import Dense
from mlpfit.net.mlpjson import Contents
from mlpfit.net.weights import Norms, NormWeights, Weights

_MAX_ADDED_WEIGHTS = 2**24
"""For one layer that only scales or picks values, and so is nearly all zeros."""


def joined(first: Contents, second: Contents) -> Contents:
    """The second after the first. It must have no scaling."""
    before, after = first.encoding, second.encoding
    encoding = replace(
        before,
        outputs=after.outputs,
        units=Units(before.units.inputs, after.units.outputs),
        frame=FrameNames(before.frame.inputs, after.frame.outputs),
    )
    return Contents(first.layers + second.layers, first.weights + second.weights, encoding, "")


def selected(contents: Contents, outputs: object) -> Contents:
    """Only these outputs, given by number or by name, in the order given."""
    layers, weights, encoding, foreign, errors = contents
    last, width = layers[-1], layers[-1].units
    _, names = encoding.names
    picks = _picks(outputs, width, () if encoding.classes else names)
    encoding = _with_outputs(encoding, picks)
    errors = Errors(tuple(errors.outputs[i] for i in picks)) if errors and errors.outputs else None
    if graph.keeps_outputs_apart(layers):
        kernel, bias = weights[-1]
        cut = Weights.of(kernel[:, picks], bias[picks], weights[-1].norms)
        layers, weights = (*layers[:-1], replace(last, units=len(picks))), (*weights[:-1], cut)
        return Contents(layers, weights, encoding, foreign, errors)
    _check_size(width, len(picks), "Picking these outputs")
    picking = Weights(np.equal.outer(np.arange(width), picks), np.zeros(len(picks), np.float32))
    return Contents(
        (*layers, Dense(len(picks), use_bias=False, trainable=False)),
        (*weights, picking),
        replace(encoding, units=Units(encoding.units.inputs)),
        mlpjson.foreign_with_layers(foreign, after=1),
        errors,
    )


def with_inputs_in_order(contents: Contents, names: Sequence[str], who: str) -> Contents:
    """The same function by name, with its inputs in the order of `names`, which it then lacks."""
    layers, weights, encoding, foreign, _ = contents
    places = _places(encoding.input_names, names, f"The inputs of {who}")
    if isinstance(graph.lower(layers)[0], graph.Fork):
        raise _fixed_order(f"The inputs of {who}", encoding.input_names, names)
    first = weights[0]
    first = Weights.of(first.kernel[places], first.bias, _norms_picked(first, "pre_norm", places))
    scaling, units = encoding.scaling, encoding.units
    encoding = replace(
        encoding,
        inputs=None,
        scaling=scaling and scaling.picked(places),
        units=Units(units.inputs and units.inputs.picked(places), units.outputs),
        frame=FrameNames(outputs=encoding.frame.outputs),
    )
    return Contents(layers, (first, *weights[1:]), encoding, foreign)


def with_outputs_in_order(contents: Contents, names: Sequence[str], who: str) -> Contents:
    """Likewise for its outputs, or its classes."""
    layers, weights, encoding, foreign, _ = contents
    places = _places(encoding.output_names, names, f"The outputs of {who}")
    if isinstance(graph.lower(layers)[-1], graph.Join) or layers[-1].units < len(places):
        raise _fixed_order(f"The outputs of {who}", encoding.output_names, names)
    last = weights[-1]
    last = Weights.of(
        last.kernel[:, places], last.bias[places], _norms_picked(last, "norm", places)
    )
    units = encoding.units
    encoding = replace(
        encoding,
        outputs=None,
        units=Units(units.inputs, units.outputs and units.outputs.picked(places)),
        frame=FrameNames(encoding.frame.inputs),
    )
    return Contents(layers, (*weights[:-1], last), encoding, foreign)


def _places(found: Sequence[str], wanted: Sequence[str], what: str) -> list[int]:
    place_of = {name: i for i, name in enumerate(found)}
    absent = [name for name in wanted if name not in place_of]
    if absent or len(place_of) < len(found) or len(set(wanted)) < len(wanted):
        lacking = f", and {quote(absent[0])} is not among them" if absent else ""
        raise InputError(
            f"{what} are {quote(list(found))}, but must be {quote(list(wanted))} in some "
            f"order{lacking}. To go by position, drop its names: Net(net.layers, net.weights)."
        )
    return [place_of[name] for name in wanted]


def _fixed_order(what: str, found: Sequence[str], wanted: Sequence[str]) -> InputError:
    return InputError(
        f"{what} are {quote(list(found))}, but must be in the order {quote(list(wanted))}. Its "
        "weights cannot be reordered at a residual link, or where one output serves two classes."
    )


def _norms_picked(weights: Weights, role: str, places: list[int]) -> Norms:
    norms = weights.norms
    if role in norms:
        norms[role] = NormWeights(*(values[places] for values in norms[role]))
    return norms


def with_scaling_as_layers(contents: Contents) -> Contents:
    """The same function, with frozen layers in front that do the work of its scaling."""
    layers, weights, encoding, foreign, errors = contents
    scaling = encoding.scaling
    if scaling is None:
        return contents
    _check_can_fold(scaling, encoding)
    width = len(scaling.offset)
    _check_size(width, width, "Folding this scaling")
    identity, zeros = np.eye(width), np.zeros(width)

    added: list[tuple[str, AnyArray, AnyArray]] = []
    kernel, bias = scaling.fold(identity, zeros)
    if scaling.clip is None:
        added.append(("linear", kernel, bias))
    else:
        # clip(z) = c - relu(2c - relu(z + c)). Unlike a difference of two relus, this keeps its
        # digits however large z is.
        added += [
            ("relu", kernel, bias + scaling.clip),
            ("relu", -identity, zeros + 2 * scaling.clip),
        ]
        first = layers[0]
        takes_signs = first.kernel_constraint is None and first.bias_constraint is None
        if graph.starts_with_affine(layers) and first.use_bias and takes_signs:
            kernel, bias = (array.astype(float) for array in weights[0])
            absorbing = Weights.of(-kernel, bias + scaling.clip * kernel.sum(0), weights[0].norms)
            weights = (absorbing, *weights[1:])
        else:
            added.append(("linear", -identity, zeros + scaling.clip))
    return Contents(
        (*(Dense(width, activation, trainable=False) for activation, _, _ in added), *layers),
        (*(Weights(kernel, bias) for _, kernel, bias in added), *weights),
        replace(encoding, scaling=None, units=Units(outputs=encoding.units.outputs)),
        mlpjson.foreign_with_layers(foreign, before=len(added)),
        errors,
    )


def _check_can_fold(scaling: Scaling, encoding: Encoding) -> None:
    _, rest = scaling.split()
    for index in rest.changed_inputs():
        raise InputError(
            f"The offset and scale of {encoding.input_name(index)} cannot be folded into float32 "
            "weights, which would lose its digits. The formats 'mlpjson' and 'js' keep them apart."
        )
    if scaling.clip is not None and scaling.clip > MAX_FOLDED_OFFSET:
        raise InputError(
            f"A clip of {scaling.clip:g} cannot be folded into float32 weights, which would lose "
            f"the inputs' digits. The limit is {MAX_FOLDED_OFFSET}."
        )


def _check_size(inputs: int, units: int, deed: str) -> None:
    if inputs * units > _MAX_ADDED_WEIGHTS:
        raise InputError(
            f"{deed} takes a further layer of {inputs:,} by {units:,} weights, but the limit is "
            f"{_MAX_ADDED_WEIGHTS:,}."
        )


def _picks(outputs: ArrayLike, width: int, names: Sequence[str]) -> list[int]:
    if isinstance(outputs, slice):
        with blaming(f"Picking the outputs {outputs}"):
            outputs = range(width)[outputs]
    if hasattr(outputs, "tolist"):
        outputs = outputs.tolist()
    is_several = isinstance(outputs, Iterable) and not isinstance(outputs, str | Set)
    listed = list(outputs) if is_several else [outputs]
    if not listed:
        raise InputError("outputs is empty, but a net needs at least one.")
    picks = []
    for output in listed:
        is_number = isinstance(output, int | np.integer) and not isinstance(output, bool)
        if is_number and -width <= output < width:
            picks.append(operator.index(output) % width)
        elif isinstance(output, str) and output in names:
            picks.append(names.index(output))
        else:
            or_names = f", or some of {quote(list(names))}" if names else ""
            raise InputError(
                f"outputs has {quote(output)}, but must list whole numbers from 0 to "
                f"{width - 1}{or_names}."
            )
    return picks


def _with_outputs(encoding: Encoding, picks: list[int]) -> Encoding:
    """Some of a classifier's outputs are no longer its classes, and a name cannot stand twice."""
    units = encoding.units.outputs and encoding.units.outputs.picked(picks)
    outputs: Keys | Targets | None = None
    frame_names: tuple[str, ...] = ()
    if not encoding.classes and len(set(picks)) == len(picks):
        if isinstance(encoding.outputs, Targets):
            outputs = Targets(tuple(encoding.outputs.targets[i] for i in picks))
        elif encoding.outputs is not None:
            outputs = Keys(tuple(encoding.outputs.names[i] for i in picks))
        if encoding.frame.outputs:
            frame_names = tuple(encoding.frame.outputs[i] for i in picks)
    return replace(
        encoding,
        outputs=outputs,
        units=Units(encoding.units.inputs, units),
        frame=FrameNames(encoding.frame.inputs, frame_names),
    )
