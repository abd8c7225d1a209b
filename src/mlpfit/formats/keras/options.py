"""A layer's training options in its config, both ways."""

from typing import Any

import numpy as np

from mlpfit.base.errors import InputError, warn
from mlpfit.base.types import AnyArray, Floats
from mlpfit.base.vocabulary import Spec, name_of
from mlpfit.formats.cursor import Cursor
from mlpfit.net.dense import Dense
from mlpfit.net.initializers import Initializer, parse_initializer
from mlpfit.net.regularization import CONSTRAINTS, REGULARIZERS

ROLES = ("kernel", "bias")


def roles_of(layer: Dense) -> tuple[str, ...]:
    """The weights that the layer has."""
    return ROLES if layer.use_bias else ("kernel",)


def read_options(config: Cursor) -> dict[str, Any]:
    """Keyword arguments of `Dense`, apart from the activation."""
    options = {key: config.get(key).value for key in ("units", "use_bias", "trainable", "name")}
    for role in ROLES:
        options[f"{role}_initializer"] = _initializer(config.get(f"{role}_initializer"))
        options[f"{role}_regularizer"] = _regularizer(config.get(f"{role}_regularizer"))
        options[f"{role}_constraint"] = _constraint(config.get(f"{role}_constraint"), role)
    return {key: value for key, value in options.items() if value is not None}


def write_options(layer: Dense) -> dict[str, Any]:
    config = {key: getattr(layer, key) for key in ("units", "use_bias", "trainable")}
    for role in ROLES:
        start = Initializer(getattr(layer, f"{role}_initializer")).to_json()
        config[f"{role}_initializer"] = _object(start["className"], start["config"])
        config[f"{role}_regularizer"] = _written_regularizer(getattr(layer, f"{role}_regularizer"))
        config[f"{role}_constraint"] = _written_constraint(getattr(layer, f"{role}_constraint"))
    return config


def as_loaded(layer: Dense, role: str, weights: Floats) -> AnyArray:
    """TensorFlow.js applies a constraint when it loads weights. Those that meet it are kept."""
    constraint = getattr(layer, f"{role}_constraint")
    if constraint is None:
        return weights
    projected = CONSTRAINTS.bind(constraint)(weights.astype(float))
    return weights if np.allclose(projected, weights, rtol=2e-6, atol=1e-7) else projected


def _written_regularizer(spec: Spec | None) -> dict[str, Any] | None:
    if spec is None:
        return None
    return _object("L1L2", {"l1": 0, "l2": 0, **REGULARIZERS.arguments(spec)})


def _written_constraint(spec: Spec | None) -> dict[str, Any] | None:
    if spec is None:
        return None
    return _object(name_of(spec).title().replace("_", ""), CONSTRAINTS.arguments(spec))


def _object(kind: str, config: dict[str, Any]) -> dict[str, Any]:
    return {"class_name": kind, "config": config}


def _named(node: Cursor) -> dict[str, Any]:
    if isinstance(node.value, str):
        return {"name": node.value}
    given = {
        key: v.value for key, v in node.get("config").entries().items() if v and key != "dtype"
    }
    return given | {"name": node["class_name"].text()}


def _initializer(node: Cursor) -> Spec | None:
    """Trained weights do not depend on it, so an unknown one is no reason to refuse them."""
    try:
        return parse_initializer(_named(node), node.place) if node else None
    except InputError as error:
        warn(f"{error} The layer gets the default initializer.")
        return None


def _regularizer(node: Cursor) -> Spec | None:
    if not node:
        return None
    rates = REGULARIZERS.arguments(REGULARIZERS.parse(_named(node), node.place))
    used = {term: rate for term, rate in rates.items() if rate}
    return {"name": "".join(used), **used} if used else None


def _constraint(node: Cursor, role: str) -> Spec | None:
    if not node:
        return None
    named = _named(node)
    axis = named.get("axis")
    if isinstance(axis, list) and len(axis) == 1:
        (axis,) = axis
    if axis == -1:  # The last axis, of a kernel's two or a bias's one.
        axis = 1 if role == "kernel" else 0
    if axis is not None:
        named["axis"] = axis
    return CONSTRAINTS.parse(named, node.place)
