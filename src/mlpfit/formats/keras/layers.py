"""From a Keras model's config and weights to a `Net`."""

import math
import re
from collections.abc import Callable

import numpy as np

from mlpfit.base.arrays import MAX_RANK, as_array
from mlpfit.base.checks import Spec, below_one, finite, flag, non_negative, whole
from mlpfit.base.errors import InputError, printable, quote, warn
from mlpfit.base.types import AnyArray, Doubles, Floats, Shape
from mlpfit.formats.builder import Builder, batch_norm, standardizing, warn_left_out
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.keras.config import (
    KerasLayer,
    as_loaded,
    check_keys,
    is_users_own,
    read_options,
    roles_of,
    steps_of,
)
from mlpfit.net.activations import ACTIVATIONS, NORMS
from mlpfit.net.affine import Scaling
from mlpfit.net.dense import layer_from_options

_LEAST_DEVIATION = 1e-7
"""What `Normalization` divides by at least: `keras.config.epsilon()`."""
_ACTIVATION_LAYERS = ("ReLU", "LeakyReLU", "ELU", "Softmax")
_LAST_AXIS = (-1, 1, [-1], [1])


def check_supported(model: Cursor) -> list[KerasLayer]:
    """The model's layers, which must be such as a net has. This needs no weights."""
    steps = steps_of(model)
    for step in steps:
        config = step.config
        if step.kind not in _READERS:
            raise InputError(
                f"{config.place} is of class {printable(step.kind[:60])}, but a net has only "
                f"{', '.join(_READERS)}."
            )
        check_keys(step.kind, config)
        dtype = config.get("dtype", "float32")
        if not isinstance(dtype.value, str):  # Keras 3 has a policy object in place of the name.
            dtype = dtype["config"]["name"]
        if dtype.value not in ("float32", "float64"):
            raise dtype.fault("but a net computes in float32")
    return steps


class KerasReader:
    """Gives one layer of a model after another to its `builder`.

    Args:
        model: The model's config, from a file or a live object.
        take: Gives the weights under a key, which must have the given shape.
        is_keras_3: Whether Keras 3 made the model, and not Keras 2 or TensorFlow.js.
        are_weights_named: Whether a key is like "my_layer/kernel", and not "layers/dense/vars/0".
        is_for_tfjs: Whether the model means what TensorFlow.js makes of it.
        noted_options: By a layer's name, the options that our writer could tell only in its note.
    """

    def __init__(
        self,
        model: Cursor,
        take: Callable[[str, Shape], Floats],
        *,
        is_keras_3: bool,
        are_weights_named: bool = False,
        is_for_tfjs: bool = False,
        noted_options: Cursor | None = None,
    ) -> None:
        self._take_by_key, self._are_weights_named = take, are_weights_named
        self._is_keras_3, self._is_for_tfjs = is_keras_3, is_for_tfjs
        self._noted_options = Cursor(None) if noted_options is None else noted_options
        self._steps = check_supported(model)
        self._given_shape = _input_shape(model, self._steps)
        sizes = self._given_shape.items()[1:]
        self._unflattened: Shape | None = tuple(size.read(whole) for size in sizes)
        """The shape of a row, until it has been flattened."""
        self.builder = Builder(math.prod(self._unflattened))
        self._forks: dict[str | None, int] = {}
        self._taken: dict[str, int] = {}

    def read(self) -> Builder:
        """The builder, once it has been given all the layers."""
        linked = {step.source for step in self._steps}
        for step in self._steps:
            _READERS[step.kind](self, step)
            if step.group in linked:
                self._forks[step.group] = self.builder.fork()
        return self.builder

    def nothing(self, step: KerasLayer) -> None:
        pass

    def noise(self, step: KerasLayer) -> None:
        if step.is_always_training:
            raise InputError(f"{step.config.place} adds noise when it predicts too.")
        warn_left_out(step.config.place)

    def add(self, step: KerasLayer) -> None:
        self._check_flat(step)
        self.builder.join(self._forks[step.source], step.config.place)

    def flatten(self, step: KerasLayer) -> None:
        order = step.config.get("data_format")
        if order.value in ("channels_first", "channelsFirst") and len(self._shape) > 1:
            raise order.fault("which puts the inputs in another order")
        self._unflattened = None

    def reshape(self, step: KerasLayer) -> None:
        target = step.config["target_shape"]
        if _unwrapped(target).value not in ([-1], [self.builder.width]):
            raise target.fault("but a net's rows are flat")
        self._unflattened = None

    def dense(self, step: KerasLayer) -> None:
        self._check_flat(step)
        config, options = step.config, read_options(step.config)
        layer = layer_from_options(options, config.place)
        found = []
        shapes = (self.builder.width, layer.units), (layer.units,)
        for role, shape in zip(roles_of(layer), shapes, strict=False):
            stored = self._take(step, role, shape)
            loaded = as_loaded(layer, role, stored) if self._is_for_tfjs else stored
            found.append(loaded)
            if loaded is not stored:
                warn(
                    f"{config.place} breaks its {role}_constraint, which is applied now, as "
                    "TensorFlow.js does on loading."
                )
        ours = self._noted_options.get(step.name)
        options |= {key: option.value for key, option in ours.entries().items()}
        self.builder.add(layer_from_options(options | {"units": layer.units}, ours.place), *found)
        self._unflattened = None
        self.activation(step)

    def activation(self, step: KerasLayer) -> None:
        place = step.config.place
        if step.kind in _ACTIVATION_LAYERS:
            spec = _activation_layer(step.kind, step.config)
        else:
            spec = self._activation_option(step.config)
        if spec in ("softmax", "log_softmax"):
            self._check_flat(step)
        if spec == "hard_sigmoid" and self._is_keras_3:
            # Keras 3's slope is 1/6, and ours is 1/5.
            self.builder.scale(Scaling(scale=5 / 6), place)
        self.builder.activate(spec, place)

    def dropout(self, step: KerasLayer) -> None:
        rate = step.config["rate"].read(below_one)
        if rate and step.is_always_training:
            raise InputError(
                f"{step.config.place} is called with training=True, so it drops values when it "
                "predicts too."
            )
        self.builder.drop(rate, step.config.place)

    def row_norm(self, step: KerasLayer) -> None:
        self._check_flat(step)
        config, shape = step.config, self._shape
        axis = _unwrapped(config.get("axis", -1))
        if axis.value not in _LAST_AXIS:
            raise axis.fault("but a net normalizes each row by itself")
        if config.get("rms_scaling", False).read(flag):
            raise config["rms_scaling"].fault("which no norm of ours computes")
        if step.kind == "RMSNormalization":
            name, epsilon, own = "rms", 1e-6, Scaling(scale=self._take(step, "scale", shape))
        else:
            name, epsilon, own = "layer", 1e-3, self._gain_and_offset(step, shape)
        given = {"name": name, "epsilon": config.get("epsilon", epsilon).value}
        is_pre_norm = step.name.endswith("_pre_norm")
        self.builder.normalize(
            NORMS.parse(given, config.place), config.place, is_pre_norm=is_pre_norm
        )
        self.builder.scale(own, config.place)

    def batch_norm(self, step: KerasLayer) -> None:
        if step.is_always_training:
            raise InputError(
                f"{step.config.place} is called with training=True, so a row's outputs depend on "
                "the others in its batch."
            )
        stored, spread = self._shapes_along(step.config.get("axis", -1))
        own = self._gain_and_offset(step, stored)
        mean, variance = (self._take(step, f"moving_{of}", stored) for of in ("mean", "variance"))
        epsilon = step.config.get("epsilon", 1e-3).read(non_negative)
        self._scale(batch_norm(mean, variance, epsilon).then(own), step, spread)

    def normalization(self, step: KerasLayer) -> None:
        config = step.config
        stored, spread = self._shapes_along(config.get("axis", []))
        if config.get("mean"):
            mean, variance = (_numbers(config[key], stored) for key in ("mean", "variance"))
        else:
            mean, variance = (self._take(step, key, stored) for key in ("mean", "variance"))
        if (variance < 0).any():
            raise InputError(f"{config.place} has a variance below 0.")
        deviation = np.maximum(np.sqrt(variance, dtype=float), _LEAST_DEVIATION)
        is_inverse = config.get("invert", False).read(flag)
        scale = (
            Scaling(scale=deviation, shift=mean) if is_inverse else standardizing(mean, deviation)
        )
        self._scale(scale, step, spread)

    def rescaling(self, step: KerasLayer) -> None:
        given = step.config["scale"], step.config.get("offset", 0)
        scale, shift = (_numbers(each, self._shape) for each in given)
        self._scale(Scaling(scale=scale, shift=shift), step, self._shape)

    @property
    def _shape(self) -> Shape:
        return self._unflattened or (self.builder.width,)

    def _check_flat(self, step: KerasLayer) -> None:
        if len(self._shape) > 1:
            raise self._given_shape.fault(
                f"but a net takes flat rows, [null, inputs], and no Flatten comes before "
                f"{quote(step.name)}"
            )

    def _take(self, step: KerasLayer, role: str, shape: Shape) -> Floats:
        """A layer's weights must be taken in the order that Keras makes them."""
        number = self._taken[step.group] = self._taken.get(step.group, -1) + 1
        is_named = self._are_weights_named
        key = f"{step.name}/{role}" if is_named else f"{step.group}/vars/{number}"
        return self._take_by_key(key, shape)

    def _gain_and_offset(self, step: KerasLayer, shape: Shape) -> Scaling:
        gain = self._take(step, "gamma", shape) if step.config.get("scale", True).read(flag) else 1
        has_offset = step.config.get("center", True).read(flag)
        return Scaling(scale=gain, shift=self._take(step, "beta", shape) if has_offset else 0)

    def _shapes_along(self, axis: Cursor) -> tuple[Shape, Shape]:
        """The shape of statistics along these axes: as stored, and as they spread over a row."""
        axis, rank = _unwrapped(axis), len(self._shape) + 1
        listed = [each.value for each in (axis.items() if isinstance(axis.value, list) else [axis])]
        if not all(type(each) is int and 0 < abs(each) < rank for each in listed):
            raise axis.fault("which is not an axis of a row")
        kept = {each % rank - 1 for each in listed}
        stored = tuple(size for i, size in enumerate(self._shape) if i in kept)
        return stored, tuple(size if i in kept else 1 for i, size in enumerate(self._shape))

    def _scale(self, scale: Scaling, step: KerasLayer, spread: Shape) -> None:
        def flat(numbers: Doubles) -> Doubles:
            if numbers.size == 1:
                return numbers.reshape(())
            return np.broadcast_to(numbers.reshape(spread), self._shape).ravel()

        self.builder.scale(
            Scaling(scale=flat(scale.scale), shift=flat(scale.shift)), step.config.place
        )

    def _activation_option(self, config: Cursor) -> Spec:
        given = config.get("activation", "linear")
        is_own, home = False, ""
        if not isinstance(given.value, str):  # Keras takes a layer or a function as an activation.
            kind, is_own = given["class_name"].text(), is_users_own(given)
            home = given.get("module", "").text()
            if kind in _ACTIVATION_LAYERS and not is_own:
                check_keys(kind, given["config"])
                return _activation_layer(kind, given["config"])
            given = given["config"] if kind == "function" else given["class_name"]
        try:  # TensorFlow has names such as softmax_v2.
            spec = ACTIVATIONS.parse(given.text().removesuffix("_v2"), given.place)
        except InputError:  # The name that this error suggests would be another function.
            raise given.fault(f"but a net has only {', '.join(ACTIVATIONS.functions)}") from None
        if spec == "gelu" and re.match(r"keras(\.src)?\.ops", home):
            return "gelu_new"  # That of `keras.ops` is approximate, unlike `keras.activations`'s.
        if is_own:  # Only its name is known, and one of ours has that name.
            finding = f"{config.place} has an activation {quote(given.value)} that is not Keras's"
            if not self._is_for_tfjs:
                raise InputError(f"{finding}, and whose code a net cannot run.")
            warn(f"{finding}. It is taken to be the usual one of that name.")
        return _leaky(0.2) if spec == "leaky_relu" else spec  # Keras's slope for that name.


_READERS: dict[str, Callable[[KerasReader, KerasLayer], None]] = {
    "InputLayer": KerasReader.nothing,
    "Dense": KerasReader.dense,
    "Dropout": KerasReader.dropout,
    **dict.fromkeys(("AlphaDropout", "GaussianDropout", "GaussianNoise"), KerasReader.noise),
    "Add": KerasReader.add,
    "Flatten": KerasReader.flatten,
    "Reshape": KerasReader.reshape,
    "Identity": KerasReader.nothing,
    "LayerNormalization": KerasReader.row_norm,
    "RMSNormalization": KerasReader.row_norm,
    "BatchNormalization": KerasReader.batch_norm,
    "Normalization": KerasReader.normalization,
    "Rescaling": KerasReader.rescaling,
    **dict.fromkeys(("Activation", *_ACTIVATION_LAYERS), KerasReader.activation),
}


def _input_shape(model: Cursor, steps: list[KerasLayer]) -> Cursor:
    """The shape of the model's input, with the batch's axis."""
    first, config = steps[0].config, model["config"]
    # Keras 2 gives a model that was built by its first call a shape only in these.
    built = Cursor(None) if isinstance(config.value, list) else config.get("build_input_shape")
    built = built or model.get("build_config").get("input_shape")
    shape = first.get("batch_shape") or first.get("batch_input_shape") or built
    if not shape:
        raise InputError(
            f"{first.place} has no batch_input_shape or batch_shape, so the model has not been "
            "built. Give it an Input."
        )
    shape = _unwrapped(shape)
    if not 2 <= len(shape.items()) <= MAX_RANK:
        raise shape.fault("but a net takes flat rows, [null, inputs]")
    return shape


def _unwrapped(given: Cursor) -> Cursor:
    """A tuple or an array, without the object that Keras may have put around it."""
    if not isinstance(given.value, dict):
        return given
    inner = given.get("items") or given["config"]["value"]
    return inner.called(given.place)


def _numbers(given: Cursor, shape: Shape) -> AnyArray:
    """One number, or an array of this shape."""
    numbers = as_array(_unwrapped(given).value, given.place)
    if numbers.size == 1:
        return numbers.reshape(())
    try:
        return np.broadcast_to(numbers, (1, *shape))[0]
    except ValueError:
        raise given.fault(f"which does not fit the shape {shape}") from None


def _activation_layer(kind: str, config: Cursor) -> Spec:
    given = {key: setting.value for key, setting in config.entries().items()}

    def number(key: str, default: float) -> float:
        return config.get(key, default).read(finite)

    if kind == "LeakyReLU":
        return _leaky(number("negative_slope", number("alpha", 0.3)))
    if kind == "ELU" and number("alpha", 1) == 1:
        return "elu"
    if kind == "Softmax" and given.get("axis", -1) in _LAST_AXIS:  # None is every axis.
        return "softmax"
    if kind == "ReLU" and not number("threshold", 0):
        slope, top = number("negative_slope", 0), config.get("max_value").value
        if top is None:
            return _leaky(slope) if slope else "relu"
        if top == 6 and not slope:
            return "relu6"
    keys = "alpha", "axis", "max_value", "negative_slope", "threshold"
    settings = ", ".join(f"{key}={quote(given[key])}" for key in keys if key in given)
    raise InputError(
        f"{config.place} is of class {kind} with {settings}, as no activation of ours is."
    )


def _leaky(slope: float) -> Spec:
    return {"name": "leaky_relu", "alpha": slope}
