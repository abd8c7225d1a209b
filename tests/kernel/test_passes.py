"""The custom calls against the Flax stack, on every instruction set that this machine has."""

from functools import partial
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from kernel.stacks import (
    EDGE_CASES,
    INSTRUCTION_SETS,
    Case,
    activation_of,
    assert_agree,
    assert_same_bytes,
    by_flax,
    by_kernel,
    cases,
    in_order,
    needs_kernel,
    only_natively,
)
from mlpfit import Dense
from mlpfit.core.activations import activate
from mlpfit.kernel import passes
from mlpfit.kernel.library import ELEMENTWISE
from mlpfit.kernel.xla import Kernel

pytestmark = [needs_kernel, pytest.mark.usefixtures("on_cpu")]
KERNELS = [Kernel(name, n, work_per_thread=1) for name in INSTRUCTION_SETS for n in (1, 2, 3)]


@partial(jax.jit, static_argnums=0)
def on_every_path(layers, params, x, by_out):
    expected, by_out = by_flax(layers, params, x, by_out)
    return expected, [by_kernel(kernel, layers, params, x, by_out) for kernel in KERNELS]


@partial(jax.jit, static_argnums=0)
def with_no_tape(layers, params, x, by_out):
    return [only_natively(kernel, layers, in_order(params), x) for kernel in KERNELS]


def check(case):
    expected, (first, *others) = on_every_path(case.layers, *case.draw())
    assert_agree(first, expected)
    for other in others:
        assert_same_bytes(other, first)
    with patch.object(passes, "_SMALL_TAPE", 0):
        assert_same_bytes(with_no_tape(case.layers, *case.draw()), first[:1] * len(KERNELS))


@settings(max_examples=25)
@given(cases())
def test_any_stack_agrees_with_flax_and_has_the_same_bytes_on_every_kernel(case):
    check(case)


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edges(name):
    check(EDGE_CASES[name])


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_activation_and_its_slope_over_the_whole_line(name):
    sizes = np.concatenate([np.geomspace(1e-30, 1e10, 400), np.linspace(0, 12, 1201), [88, 89]])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]], dtype=np.float32)[:, None]
    layer = Dense(1, activation_of(name), use_bias=False)
    params = {"Dense_0": {"kernel": np.ones((1, 1), np.float32)}}
    # Leaving out the two points at which hard_sigmoid's rounding decides its slope.
    x = x[np.abs(x[:, 0]) != 2.5]

    # Unoptimized, XLA's own slope of gelu_new is further from the truth than the tolerance.
    @partial(jax.jit, compiler_options={"xla_backend_optimization_level": 3})
    def both(x):
        value, pull_back = jax.vjp(partial(activate, layer.activation), x)
        ones = jnp.ones_like(x)
        found = [by_kernel(kernel, (layer,), params, x, ones)[:2] for kernel in KERNELS[::3]]
        return (value, *pull_back(ones)), found

    (value, slope), found = both(x)
    for our_value, our_slope in found:
        np.testing.assert_allclose(our_value, value, rtol=2e-6, atol=1e-6)
        np.testing.assert_allclose(our_slope, slope, rtol=2e-6, atol=5e-6)


def blurred(gradient):
    """JAX writes some slopes as a difference, which makes NaN of an infinite gradient."""
    return np.where(np.isfinite(gradient), gradient, np.float32("nan"))


@pytest.mark.parametrize("activation", ["relu", "relu6", "hard_sigmoid", "tanh", "gelu"])
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_nan_and_infinity_go_where_they_do_in_flax(activation, dropout):
    case = Case((Dense(5, activation, dropout=dropout), Dense(2)), 3, 6)
    for bad in np.nan, np.inf, -np.inf:
        for place in range(6):
            params, x, by_out = case.draw()
            [x, by_out, *in_order(params)][place].flat[1] = bad
            expected, found = on_every_path(case.layers, params, x, by_out)
            assert not all(np.isfinite(array).all() for array in [*expected, x, *in_order(params)])
            for each in found:
                assert_agree(each[:1], expected[:1])
                assert_agree(list(map(blurred, each)), list(map(blurred, expected)))


def test_weights_may_be_joined_and_gradients_left_out():
    case = Case((Dense(4, "tanh", residual=True), Dense(3, use_bias=False)), 4, 5)
    params, x, by_out = case.draw()
    (_, by_x, *by_weights), _ = on_every_path(case.layers, params, x, by_out)

    def total(vector, x):
        out = only_natively(KERNELS[0], case.layers, [vector], x)
        return (out * by_out).sum()

    vector = np.concatenate(in_order(params), axis=None)
    assert_agree([jax.grad(total, 0)(vector, x)], [np.concatenate(by_weights, axis=None)])
    assert_agree([jax.grad(total, 1)(vector, x)], [by_x])
