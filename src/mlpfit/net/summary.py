"""The table that `Net.summary` gives."""

from collections.abc import Sequence
from typing import Any

from mlpfit.base import text as views
from mlpfit.base.errors import printable
from mlpfit.encoding.columns import Column, Target
from mlpfit.encoding.encoding import Encoding
from mlpfit.net.dense import Dense, training_options

_MOST_NAMES = 12


class Summary(str):
    """Text that a prompt shows as it is, without quotes, and a notebook as a table."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def summarize(inputs: int, layers: tuple[Dense, ...], encoding: Encoding) -> Summary:
    rows: list[Sequence[Any]] = [("layer", "shape", "activation", "parameters", "options")]
    total = trainable = 0
    for i, layer in enumerate(layers):
        size = (inputs + layer.use_bias) * layer.units
        total += size
        trainable += size * layer.trainable
        options = training_options(layer) | ({"residual": True} if layer.residual else {})
        name = options.pop("name", i)
        listed = ", ".join(f"{key}={value}" for key, value in options.items())
        rows.append((name, f"{inputs} -> {layer.units}", layer.activation, f"{size:,}", listed))
        inputs = layer.units
    lines = [f"{total:,} parameters, {trainable:,} trainable", *_describe(encoding)]
    summary = Summary("\n".join([views.as_text(rows), *lines]))
    summary._html = views.as_html(rows, lines)
    return summary


def _describe(encoding: Encoding) -> list[str]:
    lines = []
    for title, side in ("inputs", encoding.inputs), ("outputs", encoding.outputs):
        if side is not None:
            parts = getattr(side, "columns", None) or getattr(side, "targets", side.names)
            lines.append(f"{title}: {_listed([_part(part) for part in parts])}")
    if encoding.scaling:
        scaled = [encoding.input_name(i) for i in encoding.scaling.changed_inputs()]
        lines.append(f"scaled before the first layer: {_listed(scaled)}")
    return lines


def _part(part: str | Column | Target) -> str:
    if isinstance(part, str):
        return printable(part)
    if isinstance(part, Target):
        detail = _listed([printable(str(label)) for label in part.classes])
    else:
        kinds = {"number": "", "category": f"{len(part.levels)} levels"}
        detail = kinds.get(part.kind, part.kind)
    return printable(part.name) + (f" ({detail})" if detail else "")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
