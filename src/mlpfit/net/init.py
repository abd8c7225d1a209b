"""Making a net: from sizes with fresh weights, or from other nets in a row."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np

from mlpfit.base.arrays import read_only
from mlpfit.base.checks import Spec, count, names, optional, whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.imports import exported_from
from mlpfit.net import graph, surgery
from mlpfit.net.dense import Dense, layer_from_options, plain_layer
from mlpfit.net.initializers import NumPySource, Source, draw
from mlpfit.net.names import Encoding, plain_inputs, plain_outputs
from mlpfit.net.net import Net
from mlpfit.net.weights import Weights, fresh_norms, map_weights

MAX_WEIGHTS = 2**30
Sizes = Sequence[int | Dense | Mapping[str, Any]]
"""The number of inputs, and then one entry for each layer."""


@exported_from("mlpfit")
def init(
    sizes: Sizes,
    *,
    seed: int | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Net:
    """Make a new net with random weights.

    Args:
        sizes: The number of inputs, and then an entry for each layer. A number is a relu layer of
            that many units, or a linear one if it comes last. For any other layer, give a `Dense`
            or a dict of its options.
        seed: The same seed gives the same weights. None draws fresh ones.
        inputs: Names for the inputs, so that the net takes dicts. As in brain.js's records, an
            absent key then counts as 0.
        outputs: Names for the outputs.

    Examples:
        >>> import mlpfit
        >>> mlpfit.init([4, 64, mlpfit.Dense(2, "softmax")], seed=0).sizes
        [4, 64, 2]
    """
    width, *rest = as_sizes(sizes)
    layers = tuple(rest)
    graph.check_widths(width, layers)
    widths = [width, *(layer.units for layer in layers)]
    size = sum(before * after for before, after in pairwise(widths))
    if size > MAX_WEIGHTS:
        raise InputError(f"sizes call for {quote(size)} weights; the limit is {MAX_WEIGHTS}.")
    source = NumPySource(optional(count)(seed, "seed"))
    encoding = Encoding(
        None if inputs is None else plain_inputs(names(inputs, "inputs"), "keys"),
        None if outputs is None else plain_outputs(names(outputs, "outputs"), "keys"),
    )
    return Net(layers, list(draw_weights(width, layers, source)))._replace(encoding=encoding)


@exported_from("mlpfit")
def chain(*nets: Net) -> Net:
    """Join nets into one that runs them in turn, such as a trunk and a head.

    The result has the first net's input names and scaling, and the last one's output names. The
    scaling of any later net is folded into its weights, as by `Net.folded`.

    Args:
        *nets: The nets, in order. Each takes as many inputs as the one before it gives outputs.
            Where both have names, those are matched.

    Examples:
        >>> import mlpfit
        >>> mlpfit.chain(mlpfit.init([3, mlpfit.Dense(16, "relu")]), mlpfit.init([16, 2])).sizes
        [3, 16, 2]
    """
    if not nets:
        raise InputError("chain needs at least one net.")
    for i, net in enumerate(nets):
        if not isinstance(net, Net):
            raise InputError(
                f"nets[{i}] is {quote(net)}, but must be a Net, as in chain(trunk, head)."
            )
    chained = nets[0]
    for i, (before, after) in enumerate(pairwise(nets)):
        if before.sizes[-1] != after.sizes[0]:
            raise InputError(
                f"nets[{i}] has {before.sizes[-1]} outputs, so nets[{i + 1}] must have as many "
                f"inputs, but it has {after.sizes[0]}."
            )
        chained = surgery.joined(chained, after, f"nets[{i + 1}]")
    return chained


def redrawn(net: Net, seed: int) -> Net:
    """What `init` gives with this seed, for the sizes of a net that it has made. It is quicker."""
    drawn = draw_weights(net.sizes[0], net.layers, NumPySource(seed))
    return net._with_trusted_weights(tuple(map_weights(read_only, own) for own in drawn))


def as_sizes(sizes: Any) -> list[Any]:
    """The number of inputs, and then a `Dense` for each layer."""
    entries = sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
    if not isinstance(entries, list | tuple) or len(entries) < 2:
        raise InputError(f"sizes is {quote(sizes)}, but must list the inputs, then each layer.")
    width = whole(entries[0], "sizes[0], the number of inputs,")
    layers = (
        as_layer(entry, f"sizes[{i}]", last=i == len(entries) - 1)
        for i, entry in enumerate(entries[1:], start=1)
    )
    return [width, *layers]


def draw_weights(inputs: int, layers: tuple[Dense, ...], source: Source) -> Iterator[Weights]:
    """The weights of each layer, from its initializers."""
    for i, layer in enumerate(layers):
        bias_initializer = layer.bias_initializer if layer.use_bias else "zeros"
        try:
            kernel = draw(cast(Spec, layer.kernel_initializer), (inputs, layer.units), source)
            bias = draw(cast(Spec, bias_initializer), (layer.units,), source)
        except InputError as error:
            raise InputError(f"layers[{i}]: {error}") from None
        yield Weights.of(kernel, bias, fresh_norms(layer, inputs))
        inputs = layer.units


def as_layer(entry: object, place: str, *, last: bool) -> Dense:
    if isinstance(entry, Dense):
        return entry
    if isinstance(entry, Mapping):
        return layer_from_options(entry, place)
    return plain_layer(whole(entry, place), last=last)
