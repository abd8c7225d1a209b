"""From a live model of Keras 2 or 3, on any backend, to a `Net`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mlpfit.base.arrays import checked
from mlpfit.base.errors import InputError, quote, told
from mlpfit.base.files import parse_json
from mlpfit.base.types import AnyArray, Doubles, Floats, Shape
from mlpfit.formats.comparing import check_same, trial_rows
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.keras.layers import Source, translate
from mlpfit.formats.keras.steps import groups_of
from mlpfit.net.net import Net


def from_keras(model: Any) -> Net:
    if not (hasattr(model, "to_json") and hasattr(model, "predict_on_batch")):
        raise InputError(
            f"model is {quote(model)}, but must be a keras.Model. mlpfit.load opens a .keras file."
        )
    try:
        text = model.to_json()
    except Exception as error:
        raise InputError(f"Keras cannot describe the model: {told(error)}") from error
    config, variables = Cursor(parse_json(text)), dict(_variables(model, ""))

    def take(key: str, shape: Shape) -> Floats:
        if key not in variables or tuple(variables[key].shape) != shape:
            raise InputError(f"The model has no weights {quote(key)} of shape {shape}.")
        return checked(np.asarray(variables[key].numpy()), quote(key))

    is_keras_3 = not config.get("keras_version", "3").text().startswith("2.")
    net = translate(Source(config=config, take=take, is_keras_3=is_keras_3)).net()
    x = trial_rows(net)
    try:
        found = _predictions(model, x, is_keras_3=is_keras_3)
    except Exception as error:
        raise InputError(f"The model fails on {len(x)} rows: {told(error)}") from error
    check_same(net, x, found, "The model", is_coarse=not all(map(_is_on_cpu, variables.values())))
    return net


def _predictions(model: Any, x: Doubles, *, is_keras_3: bool) -> AnyArray:
    """Not by `predict_on_batch`, which keeps compiled code in the model, and sets its variables."""
    rows = x.reshape(len(x), *model.inputs[0].shape[1:]).astype(np.float32)
    if is_keras_3:
        kinds = model.trainable_variables, model.non_trainable_variables
        values = ([variable.value for variable in kind] for kind in kinds)
        outputs, _ = model.stateless_call(*values, rows, training=False)
    else:
        outputs = model(rows, training=False)
    if isinstance(outputs, dict | list | tuple):
        (outputs,) = outputs.values() if isinstance(outputs, dict) else outputs
    return np.array(outputs.tolist() if hasattr(outputs, "detach") else outputs)  # PyTorch's


def _variables(model: Any, parent: str) -> Iterator[tuple[str, Any]]:
    """Each under the key that it would have in a `.keras` file."""
    groups = groups_of((type(layer).__name__ for layer in model.layers), parent)
    for layer, group in zip(model.layers, groups, strict=True):
        if hasattr(layer, "layers"):
            yield from _variables(layer, f"{group}/")
        else:
            yield from ((f"{group}/vars/{i}", each) for i, each in enumerate(layer.weights))


def _is_on_cpu(variable: Any) -> bool:
    """Elsewhere, most backends multiply in TF32 or bfloat16."""
    tensor = variable if callable(variable.value) else variable.value
    return "cpu" in str(getattr(tensor, "device", "cpu")).lower()
