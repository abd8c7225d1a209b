"""Which of a graph's outputs a net is to give, and what else a program expects of its file."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from mlpfit.base.errors import InputError, listed, quote, told
from mlpfit.formats.flow import ANY_ROWS, needed_for
from mlpfit.formats.onnx.calls import PRODUCTS, RANDOM, OnnxGraph
from mlpfit.formats.onnx.operators import Replay
from mlpfit.net.onnx_interface import NEWEST_OPSET, OLDEST_OPSET, OnnxInterface

_COPIES = ("Identity", "ZipMap")
"""The operators that may stand between a classifier's scores and an output."""
_MOST_COPIES = 16
_PICKING = ("Split", "Slice", "Gather")
_SAMPLING = ("Add", "Sum", "Bernoulli", "Multinomial")
"""The operators by which a mean, or logits, become random."""
_MEAN_OF = "deterministic_"
"""What Unity's ML-Agents puts before the name of its sampled actions."""
_MOST_CONSTANT_NUMBERS = 2**12
"""A larger constant is no fact about a file, but weights."""
Decision = tuple[str, list[Any] | None]
"""The scores that decide an output of labels, and the classes if it lists them."""


def scores_and_classes(graph: OnnxGraph, output: str | None) -> Decision:
    """The name of the one value that a net gives, and the labels of any classes."""
    if output is not None and output not in (*graph.calls, *graph.outputs):
        raise InputError(
            f"output is {quote(output)}, but the graph has the outputs {listed(graph.outputs)}."
        )
    if f"{_MEAN_OF}{output}" in graph.outputs:
        raise InputError(
            f"{quote(output)} is sampled, but a net draws no random numbers. Pass "
            f"output={quote(f'{_MEAN_OF}{output}')}."
        )
    names = _deterministic(graph) if output is None else [output]
    decisions = {name: _decision(graph, name) for name in names}
    scores = {_origin(graph, name, _COPIES) for name, found in decisions.items() if found is None}
    decided = [found for found in decisions.values() if found is not None]
    if not scores and decided:
        raise InputError(
            "The graph gives only the likeliest class or action, but a net gives scores. Export "
            f"the model without its argmax, or pass output={quote(decided[0][0])}."
        )
    if len(scores) != 1 or any(source not in scores for source, _ in decided):
        raise InputError(
            f"The graph has the outputs {listed(graph.outputs)}, but a net has one. Choose it with "
            "output=, or in a command with --output."
        )
    (name,) = scores
    for other in graph.outputs if output is not None else ():
        with suppress(InputError):  # It was not asked for.
            decided += filter(None, [_decision(graph, other)])
    classes = next((classes for source, classes in decided if classes and source == name), None)
    return _without_first_class(graph, name) if classes else name, classes


def _deterministic(graph: OnnxGraph) -> list[str]:
    """The outputs that are not constants, and without the random ones if others stand for those."""
    varying: set[str] = set()
    random: set[str] = set()
    # For each value, the last layers or parts of layers that it is made from.
    heads: defaultdict[str, frozenset[str]] = defaultdict(frozenset)
    sampled_around = set()
    for name in needed_for("", graph.sources | {"": graph.outputs})[:-1]:  # No value is called "".
        if (call := graph.calls.get(name)) is None:
            varying |= set() if graph.is_constant(name) else {name}
            continue
        own = frozenset().union(*(heads[each] for each in call.inputs))
        if call.operator in RANDOM or random.intersection(call.inputs):
            random.add(name)
            if call.operator in _SAMPLING and own:
                sampled_around.add(own)
        elif varying.intersection(call.inputs):
            varying.add(name)
            if call.operator != "Shape":
                # A value of many heads is no mean, and listing them all would take quadratic time.
                is_head = (call.operator in _PICKING and own) or call.operator in PRODUCTS
                heads[name] = frozenset([name]) if is_head or len(own) > 2 else own
    outputs = [name for name in graph.outputs if f"{_MEAN_OF}{name}" not in varying]
    steady, drawn = ([name for name in outputs if name in own] for own in (varying, random))
    # Beside sampled actions, their mean is the policy. Their spread is not, nor a critic's value.
    if steady and (not drawn or all({heads[name]} == sampled_around for name in steady)):
        return steady
    return steady + drawn or graph.outputs


def interface_of(graph: OnnxGraph, output: str, replayed: Replay, is_chosen: bool) -> OnnxInterface:
    """For a net that gives the value `output`. If the caller chose it, others are not missed."""
    given, shape = graph.declared(replayed.source), replayed.output.shape
    dtype = graph.dtype_name(replayed.element_type)
    names = {name for name in graph.outputs if _origin(graph, name, ("Identity",)) == output}
    # ML-Agents looks for the sampled actions, even where it then takes the others.
    sampled = {name.removeprefix(_MEAN_OF) for name in names} & set(graph.outputs) - names
    rows = given["shape"][0]
    sizes = [rows if size == ANY_ROWS and not isinstance(rows, int) else size for size in shape]
    outputs = []
    for name in dict.fromkeys(graph.outputs if names else [output, *graph.outputs]):
        origin = _origin(graph, name, ("Identity",))
        if name in (names or {output}):
            outputs.append({"name": name, "shape": sizes, "dtype": dtype})
        elif name in sampled:  # Its SAC squashes only these.
            tanh = bool(_inputs(graph, origin, "Tanh")) and not _inputs(graph, output, "Tanh")
            outputs.append({"name": name, "shape": sizes, "dtype": dtype, "tanh": tanh})
        elif graph.is_constant(origin) and graph.size_of(origin) <= _MOST_CONSTANT_NUMBERS:
            array = graph.constant(origin)
            if array.dtype.kind in "biuf" and np.isfinite(array).all():
                numbers = {"dtype": array.dtype.name, "constant": array.ravel().tolist()}
                outputs.append({"name": name, "shape": array.shape, **numbers})
    kept = {each["name"] for each in outputs}
    found = {
        "left_out": [] if is_chosen else [name for name in graph.outputs if name not in kept],
        "input": given,
        "outputs": outputs,
        "opset": min(max(graph.opset, OLDEST_OPSET), NEWEST_OPSET),
        "metadata": [pair for pair in graph.notes.items() if pair[0] != "mlpfit"],
        **graph.about,
    }
    try:
        return msgspec.convert(found, OnnxInterface)
    except msgspec.ValidationError as error:
        raise InputError(f"The graph's names or metadata are damaged. {told(error)}") from None


# A classifier's scores, among the labels and dicts that skl2onnx adds to its outputs


def _decision(graph: OnnxGraph, output: str) -> Decision | None:
    """None unless the output is labels."""
    name, classes = _origin(graph, output, ("Identity", "Cast", "Reshape")), None
    match _inputs(graph, name, "ArrayFeatureExtractor"):
        case (labels, place) if graph.is_constant(labels):
            name, classes = place, graph.constant(labels).ravel().tolist()
    match _inputs(graph, name, "ArgMax") or _inputs(graph, name, "Binarizer"):
        case (scores,):
            call = graph.calls[name]
            if call.operator == "Binarizer" and call.attributes.get("threshold") != 0.5:
                raise InputError(f"{call.place} has another threshold than a net's, which is 0.5.")
            if call.operator == "ArgMax" and classes and call.attributes.get("axis") not in (1, -1):
                raise InputError(f"{call.place} works across a batch, and not along each row.")
            return _origin(graph, scores, _COPIES), classes
    return None


def _without_first_class(graph: OnnxGraph, scores: str) -> str:
    """Two classes have the scores `[1 - p, p]`, and a net has just `p`."""
    match _inputs(graph, scores, "Concat"):
        case (first, second) if graph.calls[scores].attributes.get("axis") in (1, -1):
            match _inputs(graph, first, "Sub"):
                case (one, p) if p == second and graph.is_constant(one):
                    return second if np.all(graph.constant(one) == 1) else scores
    return scores


def _origin(graph: OnnxGraph, name: str, passing: tuple[str, ...]) -> str:
    """The value that this one is made from by just these operators."""
    for _ in range(_MOST_COPIES):
        call = graph.calls.get(name)
        if call is None or call.operator not in passing or not call.inputs:
            break
        name = call.inputs[0]
    return name


def _inputs(graph: OnnxGraph, name: str, operator: str) -> tuple[str, ...]:
    """The inputs of the call that gives this value, or none if it is of another operator."""
    call = graph.calls.get(name)
    return call.inputs if call and call.operator == operator else ()
