"""Stacks of layers with their data, and what Flax and the kernel each make of them."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from mlpfit import Dense
from mlpfit.base.checks import name_of
from mlpfit.core.stack import Stack
from mlpfit.kernel import library, primitive
from mlpfit.kernel.library import ELEMENTWISE
from mlpfit.kernel.passes import Passes
from mlpfit.kernel.xla import register_once
from mlpfit.net import graph
from mlpfit.net.fusing import fuse

_loaded = library.load_once()
WHY_NOT = _loaded if isinstance(_loaded, str) else ""
INSTRUCTION_SETS = [] if WHY_NOT else list(_loaded.routines)

needs_kernel = pytest.mark.skipif(not INSTRUCTION_SETS, reason=f"the kernel cannot run: {WHY_NOT}")

KEY_DATA = np.uint32([0x9E3779B9, 12345])
KINKS = np.float32([0, 6, -2.5, 2.5])


@dataclass(frozen=True)
class Case:
    layers: tuple
    inputs: int
    rows: int

    def draw(self):
        """`params`, `x`, and the gradient by the outputs."""
        rng, params, inputs = np.random.default_rng(0), {}, self.inputs
        for i, layer in enumerate(self.layers):
            kernel = rng.standard_normal((inputs, layer.units), np.float32) / inputs**0.5
            bias = {"bias": rng.standard_normal(layer.units, np.float32)} if layer.use_bias else {}
            for role, width in ("pre_norm", inputs), ("norm", layer.units):
                if spec := getattr(layer, role):
                    offset, gain = rng.standard_normal((2, width), np.float32) / 2
                    own = {"bias": offset} if name_of(spec) == "layer" else {}
                    params[f"Dense_{i}_{role}"] = own | {"scale": 1 + gain}
            params[f"Dense_{i}"], inputs = bias | {"kernel": kernel}, layer.units
        x = rng.standard_normal((self.rows, self.inputs), np.float32)
        return params, x, rng.standard_normal((self.rows, inputs), np.float32)


def in_order(params):
    names = [f"Dense_{i}{end}" for i in range(len(params)) for end in ("_pre_norm", "", "_norm")]
    return [w for name in names for _, w in sorted(params.get(name, {}).items())]


def by_flax(layers, params, x, by_out):
    """The outputs and the gradients by `x` and by each weight, and the `by_out` that was used.

    A row that comes within rounding of a kink may fall on either side of it, so it gets no
    gradient.
    """

    def outputs(params, x):
        key = jax.random.wrap_key_data(KEY_DATA, impl="threefry2x32")
        return Stack(layers).apply({"params": params}, x, key=key, capture_intermediates=True)

    out, pull_back, seen = jax.vjp(outputs, params, x, has_aux=True)
    for i, layer in enumerate(layers):
        (logits,) = seen["intermediates"][f"Dense_{i}" + "_norm" * bool(layer.norm)]["__call__"]
        distance = jnp.abs(logits[:, :, None] - KINKS[None, None])
        is_near = ((distance < 1e-5) & (distance > 0)).any((1, 2))
        by_out = jnp.where(is_near[:, None], 0, by_out)
    by_params, by_x = pull_back(by_out)
    return [out, by_x, *in_order(by_params)], by_out


def records_of(layers, inputs):
    return fuse(graph.lower(layers, training=True), inputs, gives_logits=False).records


def rates_of(layers, records):
    return np.float32([layers[own["number"]].dropout * own["drops"] for own in records])


def passes_of(kernel, layers, inputs):
    register_once(library.load())
    return Passes(kernel, records_of(layers, inputs).tobytes())


def only_natively(kernel, layers, weights, x):
    """With no reference to fall back on."""
    passes = passes_of(kernel, layers, x.shape[-1])
    masks = KEY_DATA, rates_of(layers, passes.records)
    return primitive.apply(primitive.Layers(passes, None, len(weights)), x, *masks, *weights)


def by_kernel(kernel, layers, params, x, by_out):
    out, pull_back = jax.vjp(partial(only_natively, kernel, layers), in_order(params), x)
    by_weights, by_x = pull_back(by_out)
    return [out, by_x, *by_weights]


def assert_agree(found, expected):
    """To rounding, which in a long sum goes by the largest entry. NaN and infinity must match."""
    assert len(found) == len(expected)
    for ours, theirs in zip(found, map(np.asarray, expected), strict=True):
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * scale, strict=True)


def assert_same_bytes(found, expected):
    assert [np.asarray(a).tobytes() for a in found] == [np.asarray(a).tobytes() for a in expected]


def activation_of(name):
    return {"name": name, "alpha": -0.3} if name == "leaky_relu" else name


# Around the widths of vectors and panels, and around the depth of a panel.
_sizes = st.integers(1, 70) | st.sampled_from([1, 8, 16, 32, 64, 128, 255, 256, 257, 300])
# On a row of one or two values, a small epsilon would blow rounding up.
_norms = st.sampled_from(
    [None, None, None, *({"name": n, "epsilon": 0.1} for n in ("layer", "rms"))]
)


@st.composite
def cases(draw):
    inputs = width = draw(_sizes)
    layers, widths = [], [inputs]
    for _ in range(draw(st.integers(1, 4))):
        link = draw(st.sampled_from([0, 0, 0, *range(1, len(widths) + 1)]))
        width = widths[-link] if link else draw(_sizes)
        activation = draw(st.just("relu") | st.sampled_from(ELEMENTWISE).map(activation_of))
        layer = Dense(width, activation, use_bias=draw(st.booleans()), residual=link)
        layer = replace(layer, pre_norm=draw(_norms), norm=draw(_norms))
        widths.append(width)
        layers.append(replace(layer, dropout=draw(st.sampled_from([0, 0, 0.3]))))
    return Case(tuple(layers), inputs, draw(_sizes | st.integers(250, 600)))


RELU, TANH = Dense(33, "relu"), Dense(33, "tanh", residual=True, dropout=0.5)
EDGE_CASES = {
    "one of everything": Case((Dense(1),), 1, 1),
    "past every block": Case((Dense(530, "relu"), Dense(275, "relu"), Dense(1)), 513, 1030),
    "links at both ends": Case((TANH, RELU, TANH, replace(TANH, activation="linear")), 33, 700),
    "many shards": Case((Dense(40, "relu", use_bias=False), Dense(2, "tanh")), 21, 3001),
    "a last piece of one input": Case((Dense(1),), 17, 1),
    "a tail that underflows": Case(
        (Dense(2, "relu"), *[Dense(2, residual=True)] * 5, Dense(99, "gelu")), 1, 99
    ),
    "links that cross and share a start": Case(
        (RELU, replace(RELU, residual=2), replace(TANH, residual=2), replace(TANH, residual=4)),
        33,
        70,
    ),
    "norms at both ends, in shards": Case(
        (Dense(48, "relu", pre_norm="layer", norm="layer"), Dense(21, norm="rms", residual=2)),
        21,
        900,
    ),
    "norms after relu, in pieces": Case(
        (Dense(300, "relu"), Dense(300, "relu", pre_norm="rms", norm="layer", dropout=0.3)), 19, 40
    ),
    "relu at the end": Case((Dense(1, "elu"), RELU), 300, 19),
    "every activation": Case(
        tuple(Dense(17, activation_of(name), residual=True) for name in ELEMENTWISE), 17, 9
    ),
}
