"""The description of one layer, and the penalties and constraints that it can name.

Those are written once, for NumPy and JAX arrays.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import lru_cache

import numpy as np

from mlpfit.base.checks import (
    Check,
    Spec,
    Vocabulary,
    below_one,
    count,
    flag,
    keywords,
    non_negative,
    optional,
    proportion,
    spec_to_json,
    text,
    whole,
)
from mlpfit.base.errors import InputError, quote
from mlpfit.base.imports import exported_from
from mlpfit.base.types import AnyArray, Json
from mlpfit.net.activations import ACTIVATIONS, NORMS
from mlpfit.net.initializers import Initializer, parse_initializer

MAX_LAYERS = 1000


EPSILON = 1e-7
"""TensorFlow.js's fuzz factor."""


def magnitude(x: AnyArray) -> AnyArray:
    """`abs`, with gradient 0 at 0, so that what is already exact is left alone."""
    return x * x.__array_namespace__().sign(x)


def l1(w: AnyArray, *, l1: float = 0.01) -> AnyArray:
    return l1 * magnitude(w).sum()


def l2(w: AnyArray, *, l2: float = 0.01) -> AnyArray:
    return l2 * (w * w).sum()


def l1l2(w: AnyArray, *, l1: float = 0.01, l2: float = 0.01) -> AnyArray:
    return (l1 * magnitude(w) + l2 * w * w).sum()


def max_norm(w: AnyArray, *, max_value: float = 2.0, axis: int = 0) -> AnyArray:
    return min_max_norm(w, max_value=max_value, axis=axis)


def min_max_norm(
    w: AnyArray, *, min_value: float = 0.0, max_value: float = 1.0, rate: float = 1.0, axis: int = 0
) -> AnyArray:
    norm = (w * w).sum(axis=axis, keepdims=True) ** 0.5
    wanted = rate * norm.clip(min_value, max_value) + (1 - rate) * norm
    return w * (wanted / (norm + EPSILON))


def unit_norm(w: AnyArray, *, axis: int = 0) -> AnyArray:
    return min_max_norm(w, min_value=1.0, max_value=1.0, axis=axis)


def non_neg(w: AnyArray) -> AnyArray:
    return w.clip(0, None)


def _axis(value: object, name: str) -> int:
    axis = count(value, name)
    if axis > 1:
        raise InputError(f"{name} is {axis}, but must be 0 (inputs) or 1 (outputs).")
    return axis


REGULARIZERS = Vocabulary(
    {"l1": l1, "l2": l2, "l1l2": l1l2}, checks={"l1": non_negative, "l2": non_negative}
)
CONSTRAINTS = Vocabulary(
    {
        "max_norm": max_norm,
        "min_max_norm": min_max_norm,
        "unit_norm": unit_norm,
        "non_neg": non_neg,
    },
    checks={
        "min_value": non_negative,
        "max_value": non_negative,
        "rate": proportion,
        "axis": _axis,
    },
    ordered=("min_value", "max_value"),
)


def _link_length(value: object, name: str) -> int:
    """A number of layers. 0 and 1 are kept as False and True, as files of version 1 have them."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not isinstance(value, int | np.integer) or not 0 <= value <= MAX_LAYERS:
        raise InputError(
            f"{name} is {quote(value)}, but must be True, False or the number of layers that the "
            "link spans."
        )
    return int(value) if value > 1 else bool(value)


_CHECKS: dict[str, Check] = {
    "units": whole,
    "activation": ACTIVATIONS.parse,
    "use_bias": flag,
    "trainable": flag,
    "kernel_initializer": parse_initializer,
    "bias_initializer": parse_initializer,
    "kernel_regularizer": optional(REGULARIZERS.parse),
    "bias_regularizer": optional(REGULARIZERS.parse),
    "kernel_constraint": optional(CONSTRAINTS.parse),
    "bias_constraint": optional(CONSTRAINTS.parse),
    "dropout": below_one,
    "residual": _link_length,
    "norm": optional(NORMS.parse),
    "pre_norm": optional(NORMS.parse),
    "lr_scale": non_negative,
    "name": optional(text),
}


@exported_from("mlpfit")
@dataclass(frozen=True, repr=False)
class Dense:
    """The description of one fully connected layer. It holds no weights.

    The layer computes `activation(norm(pre_norm(x) @ kernel + bias))`. Dropout comes next, and the
    residual link last.

    An activation, norm, initializer, regularizer or constraint is a name, or a dict
    `{"name": ..., argument: value}`. It may be spelt as in TensorFlow.js or as in Python. Each
    argument becomes an attribute, in its Python spelling.

    Args:
        units: The number of outputs.
        activation: Such as `"relu"`, `"tanh"` or `"softmax"`.
        use_bias: Whether the layer has a bias.
        trainable: False freezes the layer: no optimizer changes a bit of it.
        kernel_initializer: How the kernel is drawn. The default is that of TensorFlow.js, and
            differs from those of Keras and Flax.
        bias_initializer: How the bias is drawn.
        kernel_regularizer: A penalty on the kernel, which is added to the training loss.
        bias_regularizer: The same for the bias.
        kernel_constraint: A bound on the kernel, which is applied after every update.
        bias_constraint: The same for the bias.
        dropout: The share of the activated outputs that training sets to zero.
        residual: The number of layers that a link spans, ending with this one. The input of the
            first of them, before any `pre_norm`, is added to this layer's output. True means 1.
        norm: `"layer"` or `"rms"`, applied before the activation. Its `epsilon` is 1e-5 by
            default, as in PyTorch. Flax has 1e-6.
        pre_norm: Likewise, a norm of the layer's input.
        lr_scale: A factor for this layer's updates.
        name: A label for summaries and exported files.

    Examples:
        >>> import mlpfit
        >>> mlpfit.Dense(64, "hardSigmoid", kernel_regularizer={"name": "l2", "l2": 0.001})
        Dense(64, 'hard_sigmoid', kernel_regularizer={'name': 'l2', 'l2': 0.001})
    """

    units: int
    activation: Spec = "linear"
    _: KW_ONLY
    use_bias: bool = True
    trainable: bool = True
    kernel_initializer: Spec | Initializer = "glorot_normal"
    bias_initializer: Spec | Initializer = "zeros"
    kernel_regularizer: Spec | None = None
    bias_regularizer: Spec | None = None
    kernel_constraint: Spec | None = None
    bias_constraint: Spec | None = None
    dropout: float = 0.0
    residual: int = False
    norm: Spec | None = None
    pre_norm: Spec | None = None
    lr_scale: float = 1.0
    name: str | None = None

    def __post_init__(self) -> None:
        for option, check in _CHECKS.items():
            object.__setattr__(self, option, check(getattr(self, option), option))
        if self.bias_constraint and CONSTRAINTS.arguments(self.bias_constraint).get("axis"):
            raise InputError("bias_constraint.axis is 1, but a bias has only axis 0.")

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in keyword_options(self).items())
        return f"Dense({self.units}, {self.activation!r}{options})"

    def __getstate__(self) -> dict[str, Json]:
        return {"units": self.units} | function_options(self) | training_options(self)

    def __setstate__(self, options: dict[str, Json]) -> None:
        Dense.__init__(self, **options)  # An option that is newer than the pickle gets its default.


NORM_OPTIONS = ("pre_norm", "norm")
FUNCTION_OPTIONS = ("activation", "residual", *NORM_OPTIONS)
"""The options that change a net's predictions. `mlpfit.net.graph` says how."""
TRAINING_OPTIONS = tuple(
    field.name for field in fields(Dense) if field.name not in ("units", *FUNCTION_OPTIONS)
)


def function_options(layer: Dense) -> dict[str, Json]:
    """The options that prediction needs, where they differ from the defaults."""
    return _changed(layer, FUNCTION_OPTIONS)


def training_options(layer: Dense) -> dict[str, Json]:
    """The options that prediction can do without, where they differ from the defaults."""
    return _changed(layer, TRAINING_OPTIONS)


def keyword_options(layer: Dense) -> dict[str, Json]:
    """All but the units and the activation, where they differ from the defaults."""
    options = function_options(layer) | training_options(layer)
    options.pop("activation", None)
    return options


def _changed(layer: Dense, options: tuple[str, ...]) -> dict[str, Json]:
    values = {option: getattr(layer, option) for option in options}
    return {
        option: spec_to_json(value)
        for option, value in values.items()
        if value != getattr(Dense, option)
    }


def layer_from_options(options: Mapping[str, object], place: str) -> Dense:
    """The layer that a dict of options describes, in either spelling."""
    known = keywords(options, place, _CHECKS)
    if "units" not in known:
        raise InputError(f"{place} needs 'units'.")
    try:
        return Dense(**known)
    except InputError as error:
        raise InputError(f"{place}.{error}") from None


def layer_label(index: int, layer: Dense) -> str:
    """How a message names a layer."""
    return f"layers[{index}]" + (f" ({quote(layer.name)})" if layer.name else "")


@lru_cache(maxsize=256)
def plain_layer(units: int, *, last: bool) -> Dense:
    """A layer as plain MlpJson has it."""
    return Dense(units, "linear" if last else "relu")


def has_bound(layer: Dense) -> bool:
    """Whether a constraint would mean something else once the weights had absorbed a scaling."""
    return layer.bias_constraint is not None or layer.kernel_constraint not in (None, "non_neg")


def is_free(layer: Dense) -> bool:
    """Whether the layer is trained alike after its weights have absorbed a scaling."""
    return layer.trainable and layer.use_bias and not has_bound(layer)
