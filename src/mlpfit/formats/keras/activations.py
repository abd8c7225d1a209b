"""Keras's activations, whether they are an option of a layer or a layer of their own."""

import re
from collections.abc import Callable

from mlpfit.base.checks import finite
from mlpfit.base.errors import InputError, quote
from mlpfit.base.vocabulary import Spec
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.keras.keys import check_keys
from mlpfit.formats.keras.steps import is_users_own
from mlpfit.net.activations import ACTIVATIONS

LAYERS = ("ReLU", "LeakyReLU", "ELU", "Softmax")
LAST_AXIS = (-1, 1, [-1], [1])


def of_option(config: Cursor, on_users_own: Callable[[str], None]) -> Spec:
    """`on_users_own` is told of a function that is known only by a name that one of ours has."""
    given = config.get("activation", "linear")
    is_own, home = False, ""
    if not isinstance(given.value, str):  # Keras takes a layer, or a function, as an activation.
        kind, is_own = given["class_name"].text(), is_users_own(given)
        home = given.get("module", "").text()
        if kind in LAYERS and not is_own:
            check_keys(kind, given["config"])
            return of_layer(kind, given["config"])
        given = given["config"] if kind == "function" else given["class_name"]
    try:
        spec = ACTIVATIONS.parse(given.text().removesuffix("_v2"), given.place)  # TensorFlow's
    except InputError:  # Its guess at a misspelling would be another function.
        raise given.fault(f"but a net has only {', '.join(ACTIVATIONS.functions)}") from None
    if spec == "gelu" and re.match(r"keras(\.src)?\.ops", home):  # Unlike `keras.activations`'s
        return "gelu_new"
    if is_own:
        on_users_own(f"{config.place} has an activation {quote(given.value)} that is not Keras's")
    return _leaky(0.2) if spec == "leaky_relu" else spec  # Keras's slope for that name.


def of_layer(kind: str, config: Cursor) -> Spec:
    given = {key: setting.value for key, setting in config.entries().items()}

    def number(key: str, default: float) -> float:
        return config.get(key, default).read(finite)

    if kind == "LeakyReLU":
        return _leaky(number("negative_slope", number("alpha", 0.3)))
    if kind == "ELU" and number("alpha", 1) == 1:
        return "elu"
    if kind == "Softmax" and given.get("axis", -1) in LAST_AXIS:  # None is every axis.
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
