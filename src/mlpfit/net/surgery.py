"""Making a net from others: joining them, adding layers, and picking or reordering values."""

import operator
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

import numpy as np
from msgspec import structs

from mlpfit.base.checks import name_of
from mlpfit.base.errors import InputError, quote, told
from mlpfit.base.types import AnyArray, ArrayLike
from mlpfit.net import graph, mlpjson
from mlpfit.net.affine import Units
from mlpfit.net.dense import Dense
from mlpfit.net.intervals import Errors
from mlpfit.net.names import Columns, Encoding, of_table
from mlpfit.net.net import Net
from mlpfit.net.weights import Norms, NormWeights, Weights

_MAX_ADDED_WEIGHTS = 2**24
"""For one layer that only scales or picks values, and so is nearly all zeros."""


def with_layer_weights(net: Net, index: int, kernel: AnyArray, bias: AnyArray) -> Net:
    """The net with new weights in one layer, which gains a bias if it needs one."""
    layers, weights = list(net.layers), list(net.weights)
    weights[index] = Weights.of(kernel, bias, weights[index].norms)
    if bias.any():
        layers[index] = replace(layers[index], use_bias=True)
    return net._replace(layers=layers, weights=weights)


def layers_for_dropout(net: Net) -> list[int]:
    """The indices of the layers that an option `dropout` is for: hidden ones that are trained."""
    return [i for i, layer in enumerate(net.layers[:-1]) if layer.trainable]


def with_hidden_dropout(net: Net, rate: float) -> Net:
    layers = list(net.layers)
    for i in layers_for_dropout(net):
        layers[i] = replace(layers[i], dropout=rate)
    return net._replace(layers=layers)


def with_layers_added(
    net: Net,
    *,
    before: Sequence[tuple[Dense, Weights]] = (),
    after: Sequence[tuple[Dense, Weights]] = (),
    encoding: Encoding,
    errors: Errors | None,
) -> Net:
    """The net with layers at either end. Other people's keys in its file stay with their layers."""
    own = zip(net.layers, net.weights, strict=True)
    layers, weights = zip(*before, *own, *after, strict=True)
    foreign = mlpjson.foreign_with_layers(net._foreign, before=len(before), after=len(after))
    return net._replace(
        layers=layers, weights=weights, encoding=encoding, foreign=foreign, errors=errors
    )


def check_added_layer(inputs: int, units: int, deed: str) -> None:
    if inputs * units > _MAX_ADDED_WEIGHTS:
        raise InputError(
            f"{deed} takes a further layer of {inputs:,} by {units:,} weights, but the limit is "
            f"{_MAX_ADDED_WEIGHTS:,}."
        )


def joined(first: Net, second: Net, who: str) -> Net:
    """The second after the first, with its scaling folded in. `who` is what a message calls it."""
    before = first._encoding
    given, taken = before.output_names, second._encoding.input_names
    if len(given) == len(taken) and given != taken:
        second = _with_inputs_in_order(second, given, who)
    second = second.folded()
    units = Units(before.units.inputs, second._encoding.units.outputs)
    return Net(first.layers + second.layers, first.weights + second.weights)._replace(
        encoding=replace(before, outputs=second._encoding.outputs, units=units)
    )


def selected(net: Net, outputs: object) -> Net:
    """`Net.select`: only these outputs, given by number or by name, in the order given."""
    layers, weights, old, width = net.layers, net.weights, net._encoding, net.sizes[-1]
    # Some of a classifier's outputs are no longer its classes, and a name cannot stand twice.
    names = None if old.classes else old.outputs
    picks = _picks(outputs, width, names.names if names else ())
    if names and len(set(picks)) == len(picks):
        names = replace(names, columns=tuple(names.columns[i] for i in picks))
    else:
        names = None
    encoding = replace(old, outputs=names, units=Units(old.units.inputs))
    errors = None
    if net._errors and net._errors.outputs:
        errors = Errors(tuple(net._errors.outputs[i] for i in picks))

    if not graph.keeps_outputs_apart(layers):
        check_added_layer(width, len(picks), "Picking these outputs")
        layer = Dense(len(picks), use_bias=False, trainable=False)
        picking = Weights(np.equal.outer(np.arange(width), picks), np.zeros(len(picks), np.float32))
        return with_layers_added(net, after=[(layer, picking)], encoding=encoding, errors=errors)
    kernel, bias = weights[-1]
    units = Units(old.units.inputs, old.units.outputs and old.units.outputs.picked(picks))
    return net._replace(
        layers=[*layers[:-1], replace(layers[-1], units=len(picks))],
        weights=[*weights[:-1], Weights.of(kernel[:, picks], bias[picks], weights[-1].norms)],
        encoding=replace(encoding, units=units),
        errors=errors,
    )


def _picks(outputs: ArrayLike, width: int, names: Sequence[str]) -> list[int]:
    if isinstance(outputs, slice):
        try:
            outputs = range(width)[outputs]
        except (TypeError, ValueError) as error:
            raise InputError(f"Picking the outputs {outputs} failed. {told(error)}") from None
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


def check_same_norms(one: Net, other: Net, names: tuple[str, str]) -> None:
    """For nets of the same sizes, one of which is about to take or mix in the other's numbers."""
    if one.layers is other.layers:
        return
    for i, pair in enumerate(zip(one.layers, other.layers, strict=True)):
        ours, theirs = ({n.role: name_of(n.spec) for n in graph.norms_of(i, each)} for each in pair)
        if ours != theirs:
            raise InputError(
                f"layers[{i}] has the norms {ours} in {names[0]} and {theirs} in {names[1]}, but "
                "they must be the same."
            )


def matched_to(net: Net, model: Net, who: str) -> Net:
    """The net with its inputs and outputs in the order of `model`, which has the same sizes.

    A side that has names in both takes the model's. Any other goes by position.
    """
    own, wanted = net._encoding, model._encoding
    if own is wanted:
        return net
    if own.inputs and wanted.inputs and own.input_names != wanted.input_names:
        net, inputs = _with_inputs_in_order(net, wanted.input_names, who), wanted.inputs
        if of_table(own.inputs) and of_table(inputs):
            inputs = _columns_in_order(own.inputs, inputs)
        net = net._replace(encoding=replace(net._encoding, inputs=inputs))
    # The lengths differ where a lone output has a name in one net, and two classes in the other.
    names = wanted.output_names
    if len(own.output_names) == len(names) and own.output_names != names:
        net = _with_outputs_in_order(net, names, who)
        net = net._replace(encoding=replace(net._encoding, outputs=wanted.outputs))
    return net


def _with_inputs_in_order(net: Net, names: Sequence[str], who: str) -> Net:
    """The same function with its inputs in the order of `names`, and no names for them."""
    old, (first, *others) = net._encoding, net.weights
    is_linked = isinstance(graph.lower(net.layers)[0], graph.Fork)
    places = _places(old.input_names, names, f"The inputs of {who}", can_move=not is_linked)
    first = Weights.of(first.kernel[places], first.bias, _norms_picked(first, "pre_norm", places))
    encoding = replace(
        old,
        inputs=None,
        scaling=old.scaling and old.scaling.picked(places),
        units=Units(old.units.inputs and old.units.inputs.picked(places), old.units.outputs),
    )
    return net._replace(weights=[first, *others], encoding=encoding)


def _with_outputs_in_order(net: Net, names: Sequence[str], who: str) -> Net:
    """The same function with its outputs or classes in the order of `names`, and no names."""
    old, (*others, last) = net._encoding, net.weights
    is_linked = isinstance(graph.lower(net.layers)[-1], graph.Join)
    can_move = not is_linked and net.sizes[-1] == len(names)
    places = _places(old.output_names, names, f"The outputs of {who}", can_move=can_move)
    last = Weights.of(
        last.kernel[:, places], last.bias[places], _norms_picked(last, "norm", places)
    )
    units = Units(old.units.inputs, old.units.outputs and old.units.outputs.picked(places))
    return net._replace(weights=[*others, last], encoding=replace(old, outputs=None, units=units))


def _places(found: Sequence[str], wanted: Sequence[str], what: str, *, can_move: bool) -> list[int]:
    place_of = {name: i for i, name in enumerate(found)}
    absent = [name for name in wanted if name not in place_of]
    if absent or len(place_of) < len(found) or len(set(wanted)) < len(wanted):
        lacking = f", and {quote(absent[0])} is not among them" if absent else ""
        raise InputError(
            f"{what} are {quote(list(found))}, but must be {quote(list(wanted))} in some "
            f"order{lacking}. To go by position, drop its names: Net(net.layers, net.weights)."
        )
    if not can_move:
        raise InputError(
            f"{what} are {quote(list(found))}, but must be in the order {quote(list(wanted))}. Its "
            "weights cannot be reordered at a residual link, or where one output serves two "
            "classes."
        )
    return [place_of[name] for name in wanted]


def _norms_picked(weights: Weights, role: str, places: list[int]) -> Norms:
    norms = weights.norms
    if role in norms:
        norms[role] = NormWeights(*(values[places] for values in norms[role]))
    return norms


def _columns_in_order(own: Columns, model: Columns) -> Columns:
    """A table's columns, with their inputs in the order of a model that has the same inputs."""
    by_inputs = {frozenset(column.input_names): column for column in own.columns}
    columns = []
    for wanted in model.columns:
        column = by_inputs.get(frozenset(wanted.input_names), wanted)
        place_of = {str(level): i for i, level in enumerate(column.levels)}
        places = [place_of[str(level)] for level in wanted.levels]
        statistics = tuple(
            (*(numbers[i] for i in places), *numbers[len(places) :])
            for numbers in column.statistics
        )
        columns.append(
            structs.replace(
                column, levels=wanted.levels, periods=wanted.periods, statistics=statistics
            )
        )
    return replace(own, columns=tuple(columns))
