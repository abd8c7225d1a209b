"""The passes as JAX primitives, so that they work under any transformation.

Each primitive means a function of a reference, which is plain JAX. It runs as a custom call on one
CPU device, and everywhere else as what it means. So does whatever the kernel cannot do.

    primitive    means                         its derivative is      under vmap
    apply        the outputs                   forward and tangent    more rows, or members
    forward      the outputs, and a tape       the reference's        members
    tangent      their change, in a direction  the reference's        the reference
    backward     the transpose of `tangent`    the reference's        members

All take the arrays that `passes.py` describes. `tangent` also takes the tape and the direction, and
`backward` the tape and the gradient by the outputs. The tape only saves work: nothing is meant by
it, and where the reference runs, it is zeros.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from mlpfit.kernel.passes import FIRST_WEIGHT, MAX_WORKING_BYTES, RATES, Passes, members_of
from mlpfit.kernel.xla import explain_xla

Array = jax.Array
Arrays = Sequence[Array]
Positions = tuple[int, ...]
"""Some of a call's arrays, by their position among them."""
Axes = Sequence[int | None]
_LEAST_ROWS_OF_MEMBER = 16
"""Members that share their weights are one product to XLA. With fewer rows each, that is faster."""


@dataclass(frozen=True)
class Layers:
    """A stack of layers, both ways. It is the parameter of every primitive."""

    passes: Passes
    reference: Callable[..., Array]
    """From one member's arrays to its outputs. It must be hashable."""
    arrays_of_weights: int

    def __repr__(self) -> str:
        records = self.passes.records
        return "-".join(map(str, [records["inputs"][0], *records["units"]]))


def apply(layers: Layers, *arrays: Array) -> Array:
    """The outputs, for arrays that `can_take` accepts."""
    return _apply.bind(*arrays, layers=layers)[0]


def can_take(arrays: Arrays) -> bool:
    """Whether these are whole arrays of known lengths, with no mesh to lay them out on."""
    types = list(map(jax.typeof, arrays))
    meshes = [jax.sharding.get_abstract_mesh(), *(own.sharding.mesh for own in types)]
    has_lengths = all(isinstance(length, int) for own in types for length in own.shape)
    return has_lengths and all(mesh.empty for mesh in meshes) and 0 not in members_of(arrays)


# What each primitive means


def _for_each_member(function: Callable[..., Arrays], arrays: Arrays) -> Arrays:
    members = members_of(arrays)
    if not members:
        return function(*arrays)
    axes = [0 if array.shape[0] == members[0] else None for array in arrays]
    own = [array[0] if axis is None else array for array, axis in zip(arrays, axes, strict=True)]
    return jax.vmap(lambda own: _for_each_member(function, own), (axes,))(own)


def _varying(
    function: Callable[..., Any], arrays: Arrays, positions: Positions
) -> tuple[Callable[..., Any], list[Array]]:
    """The function of only the arrays at some positions, and those arrays."""

    def of_some(*some: Array) -> Any:
        new = dict(zip(positions, some, strict=True))
        return function(*(new.get(position, array) for position, array in enumerate(arrays)))

    return of_some, [arrays[position] for position in positions]


def _plain_apply(*arrays: Array, layers: Layers) -> Arrays:
    return _for_each_member(lambda *own: [layers.reference(*own)], arrays)


def _plain_forward(*arrays: Array, layers: Layers) -> Arrays:
    tape = layers.passes.tape_for(arrays)
    return [*_plain_apply(*arrays, layers=layers), jnp.zeros(tape.shape, tape.dtype)]


def _plain_tangent(*given: Array, layers: Layers, positions: Positions) -> Arrays:
    (*arrays, _), direction = given[: -len(positions)], list(given[-len(positions) :])
    return jax.jvp(*_varying(partial(_plain_apply, layers=layers), arrays, positions), direction)[1]


def _plain_backward(*given: Array, layers: Layers, positions: Positions) -> Arrays:
    def of_member(*own: Array) -> Arrays:
        *arrays, _, by_out = own
        function, some = _varying(layers.reference, arrays, positions)
        return list(jax.vjp(function, *some)[1](by_out))

    return _for_each_member(of_member, given)


# The rules that all of them share


def _define(
    name: str,
    plain: Callable[..., Arrays],
    results: Callable[..., Sequence[jax.ShapeDtypeStruct]],
    native: Callable[..., Arrays] | None = None,
) -> Primitive:
    """A primitive that means `plain`, gives such `results`, and runs as `native` where it can."""
    primitive = Primitive(f"mlpfit_{name}")
    primitive.multiple_results = True

    @partial(jax.jit, static_argnums=1)
    def compiled(arrays: Arrays, params: tuple[tuple[str, object], ...]) -> Arrays:
        return primitive.bind(*arrays, **dict(params))

    def run(*arrays: Array, **params: Any) -> Arrays:
        # Whoever is debugging wants to see each operation, and is shown those of the reference.
        if jax.config.values["jax_disable_jit"] or jax.debug_nans.value or jax.debug_infs.value:
            return plain(*arrays, **params)
        with jax.transfer_guard_host_to_device("allow"):  # The empty key and rates are NumPy's.
            return compiled(arrays, tuple(params.items()))

    def types(*arrays: Array, **params: Any) -> list[ShapedArray]:
        return [ShapedArray(own.shape, own.dtype) for own in results(arrays, **params)]

    def lower_for_cpu(context: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
        function = native if native and _stays_on_one_device(context.module_context) else plain
        return mlir.lower_fun(function)(context, *values, **params)

    primitive.def_impl(run)
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, mlir.lower_fun(plain))
    mlir.register_lowering(primitive, lower_for_cpu, platform="cpu")
    ad.primitive_jvps[primitive] = partial(_plain_jvp, plain)
    ad.primitive_transposes[primitive] = partial(_plain_transpose, plain)
    batching.primitive_batchers[primitive] = partial(_as_members, primitive, plain)
    return primitive


def _stays_on_one_device(module: mlir.ModuleContext) -> bool:
    """XLA cannot split a custom call, and an exported program may run where mlpfit is not."""
    axes = module.axis_context
    is_alone = isinstance(axes, mlir.ShardingContext) and axes.num_devices == 1
    return is_alone and not module.lowering_parameters.for_export


def _moving(tangents: Sequence[Any]) -> tuple[Positions, list[Array]]:
    """The positions of the tangents that are not known to be zero, and those tangents."""
    found = {i: own for i, own in enumerate(tangents) if not isinstance(own, ad.Zero | None)}
    return tuple(found), list(found.values())


def _plain_jvp(
    plain: Callable[..., Arrays], arrays: Arrays, tangents: Arrays, **params: Any
) -> tuple[Arrays, Arrays]:
    positions, direction = _moving(tangents)
    return jax.jvp(*_varying(partial(plain, **params), arrays, positions), direction)


def _plain_transpose(
    plain: Callable[..., Arrays], cotangents: Arrays, *given: Any, **params: Any
) -> list[Array | None]:
    positions = tuple(i for i, own in enumerate(given) if ad.is_undefined_primal(own))
    function, unknown = _varying(partial(plain, **params), given, positions)
    transposed = jax.linear_transpose(
        lambda *some: list(function(*some)), *(u.aval for u in unknown)
    )
    found = dict(
        zip(positions, transposed(list(map(ad.instantiate_zeros, cotangents))), strict=True)
    )
    return [found.get(i) for i in range(len(given))]


def _plain_batch(
    plain: Callable[..., Arrays], arrays: Arrays, axes: Axes, **params: Any
) -> tuple[Arrays, Axes]:
    function = partial(plain, **params)
    if plain is _plain_forward:  # One blank tape does for all.
        return jax.vmap(function, tuple(axes), [0, None])(*arrays), [0, None]
    results = jax.vmap(function, tuple(axes))(*arrays)
    return results, [0] * len(results)


def _as_members(
    primitive: Primitive, plain: Callable[..., Arrays], arrays: Arrays, axes: Axes, **params: Any
) -> tuple[Arrays, Axes]:
    """The mapped axis becomes a first axis of members."""
    layers: Layers = params["layers"]
    each = [
        jnp.expand_dims(array, 0) if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in zip(arrays, axes, strict=True)
    ]
    shares_weights = all(axis is None for axis in axes[FIRST_WEIGHT:][: layers.arrays_of_weights])
    if (
        not can_take(each)
        or (shares_weights and each[0].shape[-2] < _LEAST_ROWS_OF_MEMBER)
        or (primitive is not _apply and not _suits_gradient(layers, each))
    ):
        return _plain_batch(plain, arrays, axes, **params)
    results = primitive.bind(*each, **params)
    return results, [0] * len(results)


def _suits_gradient(layers: Layers, arrays: Arrays) -> bool:
    if layers.passes.is_trifling(arrays):
        return False
    if layers.passes.working_bytes(arrays) <= MAX_WORKING_BYTES:
        return True
    explain_xla("so large a batch would take the kernel too much memory")
    return False


# The primitives, and the rules that are their own


def _gradients_for(
    arrays: Arrays, layers: Layers, positions: Positions
) -> list[jax.ShapeDtypeStruct]:
    members = members_of(arrays)
    shapes = (members + arrays[position].shape[len(members) :] for position in positions)
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def _native_apply(*arrays: Array, layers: Layers) -> Arrays:
    """Only now are the rows known, as `vmap` may have added some."""
    if layers.passes.is_trifling(arrays):
        return _plain_apply(*arrays, layers=layers)
    return [layers.passes.infer(*arrays)]


_apply = _define(
    "apply",
    _plain_apply,
    lambda arrays, layers: [layers.passes.outputs_for(arrays)],
    _native_apply,
)
_forward = _define(
    "forward",
    _plain_forward,
    lambda arrays, layers: [layers.passes.outputs_for(arrays), layers.passes.tape_for(arrays)],
    lambda *arrays, layers: layers.passes.forward(*arrays),
)
_tangent = _define(
    "tangent", _plain_tangent, lambda arrays, layers, positions: [layers.passes.outputs_for(arrays)]
)
_backward = _define(
    "backward",
    _plain_backward,
    _gradients_for,
    lambda *arrays, layers, positions: layers.passes.backward(*arrays, wanted=positions),
)


def _apply_jvp(arrays: Arrays, tangents: Arrays, *, layers: Layers) -> tuple[Arrays, Arrays]:
    # The rates are constants, though what converts closures gives a tangent to every float.
    positions, direction = _moving([*tangents[:RATES], None, *tangents[FIRST_WEIGHT:]])
    if not positions or not _suits_gradient(layers, arrays):
        return _plain_jvp(_plain_apply, arrays, tangents, layers=layers)
    out, tape = _forward.bind(*arrays, layers=layers)
    return [out], _tangent.bind(*arrays, tape, *direction, layers=layers, positions=positions)


def _apply_batch(arrays: Arrays, axes: Axes, *, layers: Layers) -> tuple[Arrays, Axes]:
    """More inputs for the same net are more rows, unless each is to have the same dropout."""
    (x, key, *rest), (axis, *other_axes) = arrays, axes
    if axis is None or key.size or any(other is not None for other in other_axes):
        return _as_members(_apply, _plain_apply, arrays, axes, layers=layers)
    x = jnp.moveaxis(x, axis, -3)
    *members, length, rows, inputs = x.shape
    folded = [x.reshape(*members, length * rows, inputs), key, *rest]
    if not can_take(folded) or not x.size:
        return _plain_batch(_plain_apply, arrays, axes, layers=layers)
    out = apply(layers, *folded)
    return [out.reshape(*out.shape[:-2], length, rows, -1)], [len(members)]


def _tangent_transpose(
    cotangents: Arrays, *given: Any, layers: Layers, positions: Positions
) -> list[Array | None]:
    (by_out,), arrays, direction = cotangents, given[: -len(positions)], given[-len(positions) :]
    if isinstance(by_out, ad.Zero):
        return [None] * len(given)

    def total(gradient: Array, tangent: Any) -> Array | None:
        """Members that share an array each have a part of its gradient."""
        if not ad.is_undefined_primal(tangent):
            return None
        shared = [i for i, length in enumerate(tangent.aval.shape) if length < gradient.shape[i]]
        return gradient.sum(shared, keepdims=True) if shared else gradient

    gradients = _backward.bind(*arrays, by_out, layers=layers, positions=positions)
    return [None] * len(arrays) + list(map(total, gradients, direction))


ad.primitive_jvps[_apply] = _apply_jvp
ad.primitive_transposes[_tangent] = _tangent_transpose
batching.primitive_batchers[_apply] = _apply_batch
batching.primitive_batchers[_tangent] = partial(_plain_batch, _plain_tangent)

with suppress(ImportError, AttributeError):  # Taylor mode is experimental, so JAX may move it.
    from jax.experimental import jet

    def _apply_jet(arrays: Arrays, series: Sequence[Arrays], *, layers: Layers) -> Any:
        positions = (0, *range(FIRST_WEIGHT, len(arrays)))
        function, some = _varying(partial(_plain_apply, layers=layers), arrays, positions)
        return jet.jet(function, some, [series[i] for i in positions], factorial_scaled=False)

    jet.jet_rules[_apply] = _apply_jet  # type: ignore[assignment]
