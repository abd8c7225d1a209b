"""Moving a net's scaling into its weights, or changing it, while its function stays the same."""

from dataclasses import replace

import numpy as np

from mlpfit.base.errors import InputError, warn
from mlpfit.base.types import AnyArray
from mlpfit.net import graph
from mlpfit.net.affine import MAX_FOLDED_OFFSET, UNSCALED, Float32Scaling, Scaling, Units, fold
from mlpfit.net.dense import Dense, has_bound, is_free
from mlpfit.net.net import Net
from mlpfit.net.surgery import check_added_layer, with_layer_weights, with_layers_added
from mlpfit.net.weights import Weights


def folded_in_place(net: Net) -> Net:
    """The same function and layers, with as much of the scaling as can be in the first."""
    old = net._encoding
    if old.scaling is None or not _reaches_first_weights(net) or _is_constrained(net):
        return net
    absorbed, rest = old.scaling.split()
    units = old.units
    if absorbed.are_changed.any():
        net = with_layer_weights(net, 0, *fold(*net.weights[0], before=absorbed))
        units = Units(absorbed.as_units(then=units.inputs), units.outputs)
    return net._replace(
        encoding=replace(old, scaling=rest if rest.are_changed.any() else None, units=units)
    )


def folded(net: Net) -> Net:
    """`Net.folded`: what the first layer cannot absorb is done by frozen layers in front of it."""
    errors, net = net._errors, folded_in_place(net)
    encoding = net._encoding
    scaling, width = encoding.scaling, net.sizes[0]
    if scaling is None:
        return net._replace(errors=errors)

    _, rest = scaling.split()
    for index in np.flatnonzero(rest.are_changed).tolist():
        raise InputError(
            f"The offset and scale of {encoding.input_name(index)} cannot be folded into float32 "
            "weights, which would lose its digits. The formats 'mlpjson' and 'js' keep them apart."
        )
    if scaling.clip is not None and scaling.clip > MAX_FOLDED_OFFSET:
        raise InputError(
            f"A clip of {scaling.clip:g} cannot be folded into float32 weights, which would lose "
            f"the inputs' digits. The limit is {MAX_FOLDED_OFFSET}."
        )
    check_added_layer(width, width, "Folding this scaling")

    identity, zeros, clip = np.eye(width), np.zeros(width), scaling.clip
    kernel, bias = fold(identity, zeros, before=scaling)
    added: list[tuple[str, AnyArray, AnyArray]] = [("linear", kernel, bias)]
    if clip is not None:
        # clip(z) = c - relu(2c - relu(z + c)). Unlike a difference of two relus, this keeps its
        # digits however large z is.
        added = [("relu", kernel, bias + clip), ("relu", -identity, zeros + 2 * clip)]
        first = net.layers[0]
        takes_signs = first.kernel_constraint is None and first.bias_constraint is None
        if graph.starts_with_affine(net.layers) and first.use_bias and takes_signs:
            last_step = Scaling(scale=-1, shift=clip)
            net = with_layer_weights(net, 0, *fold(*net.weights[0], before=last_step))
        else:
            added.append(("linear", -identity, zeros + clip))
    return with_layers_added(
        net,
        before=[
            (Dense(width, activation, trainable=False), Weights(kernel, bias))
            for activation, kernel, bias in added
        ],
        encoding=replace(encoding, scaling=None, units=Units(outputs=encoding.units.outputs)),
        errors=errors,
    )


def folded_for(net: Net, taker: str) -> Net:
    """`folded_in_place` for a format, at the price of any constraint that stands in the way."""
    if net._encoding.scaling and _reaches_first_weights(net) and _is_constrained(net):
        warn(
            f"{taker} takes the net's scaling in its weights. It is folded into layers[0], which "
            "loses its constraint. Predictions are the same."
        )
        first = replace(net.layers[0], kernel_constraint=None, bias_constraint=None)
        net = net._replace(layers=[first, *net.layers[1:]])
    return folded_in_place(net)


def without_scaling(net: Net, taker: str) -> Net:
    """The same function with all of its scaling folded in, for a format that can keep none."""
    if net._encoding.clips:
        raise InputError(
            f"{taker} has no place for the net's clip. net.folded() does that in relu layers."
        )
    if net._encoding.scaling and not graph.starts_with_affine(net.layers):
        raise InputError(
            f"{taker} has no place for the scaling of {net._encoding.first_scaled_input()}, and "
            "layers[0] cannot take it in, as a pre_norm or a link reads the inputs. net.folded() "
            "adds a layer for it."
        )
    net = folded_for(net, taker)
    if net._encoding.scaling:
        raise InputError(
            f"{taker} has no place for the offset and scale of "
            f"{net._encoding.first_scaled_input()}, which cannot be folded into the first layer's "
            "float32 weights."
        )
    return net


def keeping_usable_scaling(net: Net) -> Net:
    """The net for a format that can keep its scaling apart, but only if float32 holds that."""
    scaling = net._encoding.scaling
    return folded_in_place(net) if scaling and scaling.coarse_inputs() else net


def float32_scaling(net: Net, taker: str) -> Float32Scaling | None:
    """The net's scaling, for a `taker` that applies it in float32."""
    encoding = net._encoding
    if encoding.scaling is None:
        return None
    coarse = encoding.scaling.coarse_inputs()
    if coarse:
        problem = (
            f"{taker} takes raw inputs in float32, which has too few digits for the offset and "
            f"scale of {encoding.input_name(coarse[0])}."
        )
        if not encoding.clips:
            raise InputError(f"{problem} Take its offset off beforehand, or give it a larger std.")
        # A clip suggests a running normaliser. Its run should not end as an input has not varied.
        warn(f"{problem} Unless it comes in float32 anyway, give it a larger std.")
    return encoding.scaling.in_float32()


def can_be_rescaled(net: Net) -> bool:
    return _reaches_first_weights(net) and is_free(net.layers[0])


def rescaled(net: Net, scaling: Scaling) -> Net:
    """The same function, with weights for another scaling. The net `can_be_rescaled`."""
    old = net._encoding
    # Nothing has been learnt of an input that did not vary, but the net must still respond to it.
    known = old.scaling or old.units.inputs
    if old.scaling and old.units.inputs:
        known = old.scaling.as_units(then=old.units.inputs)
    scaling = scaling.keeping_constants(known)
    new_to_old = scaling.inverse().then(old.scaling or UNSCALED)
    net = with_layer_weights(net, 0, *fold(*net.weights[0], before=new_to_old))
    units = Units(outputs=old.units.outputs)
    return net._replace(encoding=replace(old, scaling=scaling, units=units))


def _reaches_first_weights(net: Net) -> bool:
    """Whether nothing but an offset and a scale stands between the inputs and the first kernel."""
    return graph.starts_with_affine(net.layers) and not net._encoding.clips


def _is_constrained(net: Net) -> bool:
    """Whether folding the scaling in would take the first layer past a constraint."""
    first, scaling = net.layers[0], net._encoding.scaling
    flips_signs = scaling is not None and scaling.scale.min() < 0
    return has_bound(first) or (flips_signs and first.kernel_constraint is not None)
