"""From scikit-learn's MLPs, alone or after scalers in a pipeline, to a `Net`."""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mlpfit.base.errors import InputError, printable, quote
from mlpfit.base.types import Doubles
from mlpfit.formats.builder import Builder, standardizing
from mlpfit.formats.comparing import check_object
from mlpfit.formats.names import with_classes
from mlpfit.net.affine import Scaling
from mlpfit.net.dense import Dense
from mlpfit.net.names import plain_inputs
from mlpfit.net.net import Net

_MLPS = ("MLPClassifier", "MLPRegressor")
_SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")
_ACTIVATIONS = {"identity": "linear", "logistic": "sigmoid"} | {
    name: name for name in ("relu", "tanh", "softmax")
}
_INSIDE = {"net_": "Its net is net_.", "best_estimator_": "Pass its best_estimator_."}


def from_sklearn(estimator: Any) -> Net:
    steps = list(_steps(estimator, "The estimator"))
    if not steps:
        raise InputError("The pipeline has no steps.")
    scalers, (place, mlp) = steps[:-1], steps[-1]
    for scaler_place, scaler in scalers:
        _check(scaler_place, scaler, _SCALERS, fitted="n_features_in_")
    _check(place, mlp, _MLPS, fitted="coefs_")

    builder = Builder(len(mlp.coefs_[0]))
    for scaler_place, scaler in scalers:
        if scaler.n_features_in_ != builder.width:
            raise InputError(f"{scaler_place} was fitted to another number of inputs than the MLP.")
        _scale(builder, scaler, scaler_place)
    names = [mlp.activation] * (len(mlp.coefs_) - 1) + [mlp.out_activation_]
    for name, kernel, bias in zip(names, mlp.coefs_, mlp.intercepts_, strict=True):
        if name not in _ACTIVATIONS:
            raise InputError(f"{place} has the activation {quote(name)}, which a net does not.")
        builder.add(Dense(len(bias), _ACTIVATIONS[name]), kernel, bias)
    net = builder.net(keeps_scaling=True)

    first = scalers[0][1] if scalers else mlp
    if columns := list(map(str, getattr(first, "feature_names_in_", ()))):
        net = net._replace(encoding=replace(net._encoding, inputs=plain_inputs(columns, "frame")))
    is_classifier = _kind(mlp) == "MLPClassifier"
    is_binary = is_classifier and net.sizes[-1] == 1
    if is_binary and len(mlp.classes_) != 2:
        raise InputError(f"{place} was fitted to just one class.")
    if is_binary or mlp.out_activation_ == "softmax":  # Otherwise a row may have several labels.
        net = with_classes(net, mlp.classes_.tolist())

    parts = estimator, *(step for _, step in steps)
    is_subclassed = any(not type(part).__module__.startswith("sklearn.") for part in parts)

    def run(x: Doubles) -> Doubles:
        # scikit-learn's own classes change nothing as they predict, but a subclass may.
        tried = copy.deepcopy(estimator) if is_subclassed else estimator
        predict = tried.predict_proba if is_classifier else tried.predict
        with warnings.catch_warnings(action="ignore"):  # It warns that the rows have no names.
            found = np.asarray(predict(x.copy()), float)  # A scaler may have `copy=False`.
        return found[:, -1:] if is_binary else found

    check_object(net, run, "The estimator")
    return net


def _steps(estimator: Any, place: str) -> Iterator[tuple[str, Any]]:
    if _kind(estimator) != "Pipeline":
        yield place, estimator
        return
    for name, step in estimator.steps:
        if step is not None and not isinstance(step, str):  # The text is "passthrough".
            yield from _steps(step, f"Step {quote(name)}")


def _kind(estimator: object) -> str | None:
    """The name of the nearest of scikit-learn's own classes that the estimator belongs to."""
    classes = (kind for kind in type(estimator).__mro__ if kind.__module__.startswith("sklearn."))
    return next((kind.__name__ for kind in classes), None)


def _check(place: str, step: object, kinds: tuple[str, ...], *, fitted: str) -> None:
    """Refuse a step of another class, or one without `fitted`, an attribute that fitting sets."""
    if _kind(step) not in kinds:
        advice = "".join(f" {text}" for name, text in _INSIDE.items() if hasattr(step, name))
        raise InputError(
            f"{place} is of class {printable(type(step).__name__)}, but must be one of "
            f"scikit-learn's {', '.join(kinds)}.{advice}"
        )
    if not hasattr(step, fitted):
        raise InputError(f"{place} has not been fitted.")


def _scale(builder: Builder, scaler: Any, place: str) -> None:
    kind = _kind(scaler)
    if kind == "MinMaxScaler":
        builder.scale(Scaling(scale=scaler.scale_, shift=scaler.min_), place)
    else:
        centre = getattr(scaler, "center_", None)
        if kind == "StandardScaler" and scaler.with_mean:
            centre = scaler.mean_
        spread = 1 if scaler.scale_ is None else scaler.scale_
        builder.scale(standardizing(0 if centre is None else centre, spread), place)
    if getattr(scaler, "clip", False):
        low, high = getattr(scaler, "feature_range", (-1, 1))
        builder.clip(low, high, place)
