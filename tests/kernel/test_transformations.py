"""A `Model` in a caller's own JAX, against its Flax module under the same transformations."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import jet
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import mlpfit
from kernel.stacks import Case, assert_agree, assert_same_bytes, needs_kernel
from mlpfit import Dense, Model
from mlpfit.core import learner
from mlpfit.kernel import primitive

pytestmark = [needs_kernel, pytest.mark.usefixtures("on_cpu")]
ROWS = 17


@pytest.fixture(autouse=True, scope="module")
def best_kernel():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLPFIT_KERNEL", raising=False)
        yield


def ours(model, x, key):
    return model(x, key=key)


def flaxs(model, x, key):
    return model.module.apply({"params": model.params}, x, key=key)


def arguments(*layers, inputs=3, rows=ROWS):
    params, x, _ = Case(layers, inputs, rows).draw()
    return jax.device_put((Model(params, layers), x, jax.random.key(7)))


def smooth():
    return arguments(Dense(5, "tanh"), Dense(2))


def dropping():
    return arguments(Dense(5, "swish", norm="layer", dropout=0.3), Dense(3, "softmax"))


def custom_calls(function, *given):
    text = jax.jit(function).lower(*given).as_text()
    return {name for name in ("infer", "forward", "backward") if f"call @mlpfit_{name}(" in text}


def flat(tree):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


# Each transformation takes a function of (model, x, key) that gives an array, and gives another.


def total(f):
    return lambda *given: jnp.sin(f(*given)).mean()


def several(tree, axis=0):
    return jax.tree.map(lambda a: jnp.stack([a, -0.7 * a, 0.5 * a + 0.1], axis), tree)


def direction(tree):
    return jax.tree.map(jnp.cos, tree)


def over_nets_and_rows(f):
    def mapped(m, x, k):
        return jax.vmap(f, (-1, 1, 0))(several(m, -1), several(x, 1), jax.random.split(k, 3))

    return mapped


def scan(f):
    def scanned(m, x, k):
        def step(x, _):
            out = f(m, x, k)
            return x + out.mean(), out

        return jax.lax.scan(step, x, length=2)[1]

    return scanned


def linearized_and_transposed(f):
    def transposed(m, x, k):
        out, linear = jax.linearize(lambda m, x: f(m, x, k), m, x)
        return flat(jax.linear_transpose(linear, m, x)(out))

    return transposed


def jacobian(of):
    def transformation(f):
        def by_scales(m, x, k):
            def scaled(s):
                return f(jax.tree.map(lambda w: s[0] * w, m), s[1] * x, k).ravel()[:3]

            return of(scaled)(jnp.ones(2))

        return by_scales

    return transformation


TRANSFORMATIONS = {
    "jit": lambda f: jax.jit(f),
    "grad": lambda f: lambda m, x, k: flat(jax.grad(total(f), (0, 1))(m, x, k)),
    "grad by weights": lambda f: lambda m, x, k: flat(jax.grad(total(f))(m, x, k)),
    "grad by x": lambda f: jax.grad(total(f), 1),
    "jvp": lambda f: lambda m, x, k: flat(jax.jvp(partial(call, f, k), (m, x), direction((m, x)))),
    "transpose": linearized_and_transposed,
    "jacfwd": jacobian(jax.jacfwd),
    "jacrev": jacobian(jax.jacrev),
    "over nets": lambda f: lambda m, x, k: jax.vmap(f, (0, None, None))(several(m), x, k),
    "over batches": lambda f: lambda m, x, k: jax.vmap(f, (None, 1, None))(m, several(x, 1), k),
    "over rows": lambda f: lambda m, x, k: jax.vmap(f, (None, 0, None))(m, x[..., None, :], k),
    "over keys": lambda f: lambda m, x, k: jax.vmap(partial(f, m, x))(jax.random.split(k, 2)),
    "over all": over_nets_and_rows,
    "scan": scan,
    "cond": lambda f: lambda m, x, k: jax.lax.cond(x.sum() > 0, f, negated(f), m, x, k),
    "checkpoint": lambda f: jax.checkpoint(f),
}


def call(f, k, m, x):
    return f(m, x, k)


def negated(f):
    return lambda m, x, k: -f(m, x, k)


def transformed(names, function):
    """The first is the outermost."""
    for name in reversed(names):
        function = TRANSFORMATIONS[name](partial(function))  # A new one, so nothing is cached.
    return function


def check(names, given):
    found, expected = jax.jit(lambda: [transformed(names, f)(*given) for f in (ours, flaxs)])()
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max(), strict=True)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_each_transformation(name):
    check([name], dropping())


@pytest.mark.slow
@pytest.mark.parametrize("outer", TRANSFORMATIONS)
def test_every_pair(outer):
    for i, inner in enumerate(TRANSFORMATIONS):
        check([outer, inner], dropping() if (i + len(outer)) % 3 == 0 else smooth())


@st.composite
def smooth_stacks(draw):
    """Second derivatives of a kink would hinge on rounding."""
    widths = [draw(st.integers(2, 20))]
    layers = []
    for _ in range(draw(st.integers(1, 2))):
        link = draw(st.integers(0, len(widths)))
        widths.append(widths[-link] if link else draw(st.integers(2, 20)))
        options = {
            "use_bias": draw(st.booleans()),
            "norm": draw(st.sampled_from([None, None, {"name": "rms", "epsilon": 0.1}])),
            "dropout": draw(st.sampled_from([0, 0, 0.3])),
        }
        activation = draw(st.sampled_from(["tanh", "sigmoid", "gelu", "sin"]))
        layers.append(Dense(widths[-1], activation, residual=link, **options))
    return arguments(*layers, inputs=widths[0], rows=draw(st.sampled_from([1, 5, 16, 40])))


@settings(max_examples=15)
@given(st.lists(st.sampled_from(list(TRANSFORMATIONS)), min_size=2, max_size=3), smooth_stacks())
def test_any_stack_under_any_transformations(names, given):
    check(names, given)


BOTH = {"forward", "backward"}


@pytest.mark.parametrize(
    ("names", "calls"),
    [
        (["scan", "over rows"], {"forward"}),
        (["grad", "over rows"], BOTH),
        (["grad", "scan", "jit"], BOTH),
        (["grad", "cond"], BOTH),
        (["grad", "checkpoint"], BOTH),
        (["grad", "over nets"], BOTH),
        (["over nets", "grad"], BOTH),
        (["over all", "scan", "grad", "over nets"], BOTH),
        (["over batches", "grad"], BOTH),
        (["over rows", "grad"], set()),
        (["grad", "grad"], set()),
        (["jvp", "grad"], set()),
        (["grad", "jvp"], set()),
    ],
    ids=lambda value: " of ".join(value) if isinstance(value, list) else "",
)
def test_what_takes_the_kernel(names, calls):
    assert custom_calls(transformed(names, ours), *smooth()) == calls
    check(names, smooth())


def test_nets_under_vmap_are_one_call_and_each_has_the_bytes_that_it_has_alone():
    model, x, _ = arguments(Dense(64, "relu"), Dense(64, "tanh"), Dense(1), inputs=8, rows=300)
    models = several(several(model))

    def passes(model):
        out, pull_back = jax.vjp(lambda model, x: model(x), model, x)
        return jax.tree.leaves((out, pull_back(out)))

    together = jax.jit(jax.vmap(jax.vmap(passes)))
    text = together.lower(models).as_text()
    assert (text.count("call @mlpfit_forward("), "while" in text) == (1, False)
    found = together(models)
    for i in np.ndindex(3, 3):
        alone = jax.jit(passes)(jax.tree.map(lambda w, i=i: w[i], models))
        assert_same_bytes([array[i] for array in found], alone)


def test_many_rows_need_no_tape():
    model, x, _ = arguments(Dense(64, "tanh"), Dense(64, "tanh"), Dense(1), rows=20_000)
    mapped = jax.vmap(lambda model: model(x))
    assert custom_calls(mapped, several(model)) == {"infer"}
    memory = jax.jit(mapped).lower(several(model)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 20_000 * 64
    assert_agree([mapped(several(model))[0]], [flaxs(model, x, None)])


def test_members_that_would_need_too_much_memory_are_left_to_flax(monkeypatch):
    monkeypatch.setattr(primitive, "MAX_WORKING_BYTES", 20_000)
    assert custom_calls(transformed(["grad"], ours), *smooth()) == BOTH
    assert not custom_calls(transformed(["over nets", "over nets", "grad"], ours), *smooth())
    check(["over nets", "over nets", "grad"], smooth())


def test_the_pure_core_takes_it_over_seeds():
    model, x, key = smooth()
    adam = learner(lr=0.01)

    def train(key):
        step = lambda state, _: (adam.step(state, {"x": x, "y": x[:, :2]})[0], None)  # noqa: E731
        return jax.lax.scan(step, adam.init(model.reinit(key), key), length=5)[0].model

    keys = jax.random.split(key, 3)
    assert custom_calls(jax.vmap(train), keys) == BOTH
    found = jax.jit(jax.vmap(train))(keys)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLPFIT_KERNEL", "xla")
        assert not custom_calls(jax.vmap(train), keys)
        assert_agree(jax.tree.leaves(found), jax.tree.leaves(jax.jit(jax.vmap(train))(keys)))


@pytest.mark.parametrize("names", [[], ["grad"], ["over nets", "grad"], ["jvp"]], ids=str)
def test_with_no_jit(names):
    expected = jax.jit(transformed(names, flaxs))(*smooth())
    assert_agree([transformed(names, ours)(*smooth())], [expected])
    with jax.disable_jit():
        assert_agree([transformed(names, ours)(*smooth())], [expected])


def test_debug_nans_names_the_operation():
    model, x, _ = smooth()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="dot_general"):
        jax.jit(lambda x: model(x * jnp.inf))(jnp.abs(x))


def test_a_pullback_is_right_though_its_outputs_came_from_the_reference():
    model, x, key = dropping()
    with jax.debug_infs(True):
        out, pull_back = jax.vjp(partial(call, ours, key), model, x)
    assert custom_calls(lambda f: f(out), pull_back) == {"backward"}
    expected = jax.vjp(partial(call, flaxs, key), model, x)[1](out)
    assert_agree([flat(jax.jit(lambda f: f(out))(pull_back))], [flat(expected)])


def gradient(f):
    return lambda model, x: jax.grad(total(f))(model, x, None)


@pytest.mark.parametrize("way", ["placed", "explicit", "in_shardings", "shard_map"])
def test_sharding_falls_to_flax(way):
    model, x, _ = jax.tree.map(np.asarray, (*arguments(Dense(5, "tanh"), Dense(2), rows=16)[:2], 0))
    kind = AxisType.Explicit if way == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices("cpu"))
    by_rows, whole = NamedSharding(mesh, P("rows")), NamedSharding(mesh, P())
    function, given = jax.jit(gradient(ours)), jax.device_put((model, x), (whole, by_rows))
    if way == "in_shardings":
        function, given = jax.jit(gradient(ours), in_shardings=(whole, by_rows)), (model, x)
    elif way == "shard_map":
        mapped = jax.shard_map(
            partial(ours, key=None), mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows")
        )
        function = jax.jit(gradient(lambda model, x, _: mapped(model, x)))
    with jax.set_mesh(mesh if way == "explicit" else None):
        assert "call @mlpfit" not in function.lower(*given).as_text()
        found = jax.device_get(function(*given))
    assert_agree([flat(found)], [flat(gradient(flaxs)(model, x))])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_another_platform_gets_the_reference(platform):
    traced = jax.jit(transformed(["over nets", "grad"], ours)).trace(*dropping())
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("dot_general" in text, "call @mlpfit" in text) == (True, False)


def test_an_export_needs_no_mlpfit():
    model, x, _ = smooth()
    (length,) = jax.export.symbolic_shape("n")
    for function, rows in (model, ROWS), (model, length), (jax.vmap(model), length):
        shape = jax.ShapeDtypeStruct((rows, 3), jnp.float32)
        exported = jax.export.export(jax.jit(lambda x, f=function: f(x)))(shape)
        assert "call @mlpfit" not in exported.mlir_module()
        assert_agree([exported.call(x)], [flaxs(model, x, None)])


def implicit(f, model, x, key):
    """JAX gives a tangent to every constant of a root's function."""

    def residual(z):
        return z - 0.1 * f(model, z * x, key).mean()

    return jax.lax.custom_root(residual, 0.5, lambda g, z: z - g(z), lambda g, y: y / g(1.0))


def natural(f, model, x, key):
    """A solver that is not for symmetric systems transposes the pullback."""
    out, linear = jax.linearize(lambda x: f(model, x, key), x)
    pull_back = jax.vjp(lambda x: f(model, x, key), x)[1]
    solved = jax.scipy.sparse.linalg.bicgstab(lambda d: pull_back(linear(d))[0] + d, x, maxiter=3)
    return flat([solved[0], jax.linear_transpose(pull_back, out)((x,))])


def taylor(f, model, x, key):
    return jet.jet(jax.jit(lambda x: f(model, x, key)), [x], [[x, -x, 2 * x]])


USES = {"root": jax.grad(implicit, 1), "solve": natural, "jet": taylor}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_solvers_and_series(use):
    found, expected = (jax.jit(partial(use, f))(*smooth()) for f in (ours, flaxs))
    assert_agree([flat(found)], [flat(expected)])


def test_calls_too_small_to_gain_are_left_to_flax():
    model, x, key = smooth()
    many = several(several(several(several(model))))
    over_many = jax.vmap(jax.vmap(jax.vmap(jax.vmap(lambda model: gradient(ours)(model, x)))))
    assert not custom_calls(ours, model, x[0], key)
    assert not custom_calls(gradient(ours), model, x[0])
    assert not custom_calls(over_many, many)
    wide, x, _ = arguments(Dense(64, "tanh"), Dense(64))
    assert custom_calls(gradient(ours), wide, x[0]) == BOTH


def test_a_call_transfers_nothing_that_a_guard_would_see():
    model, x, _ = smooth()
    with jax.transfer_guard("disallow"):
        found = model(x)
    assert_agree([found], [flaxs(model, x, None)])


def test_empty_axes():
    model, x, _ = smooth()
    none = jax.tree.map(lambda w: w[None][:0], model)
    assert jax.vmap(lambda model: model(x))(none).shape == (0, ROWS, 2)
    assert jax.vmap(model)(x[:0]).shape == (0, 2)
    assert flat(jax.vmap(gradient(ours), (0, None))(none, x)).size == 0


def test_a_gradient_by_one_array_in_64_bit_mode():
    model, x, _ = smooth()

    def by_bias(f):
        def of(bias):
            last = model.params["Dense_1"] | {"bias": bias}
            return total(f)(replace(model, params=model.params | {"Dense_1": last}), x, None)

        return jax.grad(of)(model.params["Dense_1"]["bias"])

    with jax.enable_x64(True):
        assert_agree([by_bias(ours)], [by_bias(flaxs)])


def test_a_very_wide_model_is_left_to_flax():
    assert not custom_calls(lambda m: m(jnp.ones(1024)), mlpfit.init([1024, 1024]).to_flax())
