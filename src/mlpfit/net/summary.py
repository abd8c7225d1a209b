"""The table that `Net.summary` gives."""

from collections.abc import Sequence

from mlpfit.base import text
from mlpfit.base.errors import printable
from mlpfit.net import graph
from mlpfit.net.dense import Dense, keyword_options
from mlpfit.net.names import Column, Encoding, Target, firm

_MOST_NAMES = 12


class Summary(str):
    """Text that a prompt shows as it is, without quotes, and a notebook as a table."""

    _html: str

    def __new__(cls, plain: str, html: str = "") -> "Summary":
        summary = super().__new__(cls, plain)
        summary._html = html
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def summarize(inputs: int, layers: tuple[Dense, ...], encoding: Encoding) -> Summary:
    rows: list[Sequence[object]] = [("layer", "shape", "activation", "parameters", "options")]
    total = trainable = 0
    for i, layer in enumerate(layers):
        size = inputs * layer.units + (layer.units if layer.use_bias else 0)
        for norm in graph.norms_of(i, layer):
            size += norm.width(inputs, layer) * (2 if norm.centres else 1)
        total += size
        if layer.trainable:
            trainable += size
        options = keyword_options(layer)
        name = options.pop("name", i)
        listed = ", ".join(f"{key}={value}" for key, value in options.items())
        rows.append((name, f"{inputs} -> {layer.units}", layer.activation, f"{size:,}", listed))
        inputs = layer.units
    lines = [f"{total:,} parameters, {trainable:,} trainable", *_describe(encoding)]
    return Summary("\n".join([text.as_text(rows), *lines]), text.as_html(rows, lines))


def _describe(encoding: Encoding) -> list[str]:
    lines = []
    if inputs := firm(encoding.inputs):
        lines.append(f"inputs: {_listed(list(map(_describe_column, inputs.columns)))}")
    if outputs := firm(encoding.outputs):
        lines.append(f"outputs: {_listed(list(map(_describe_target, outputs.columns)))}")
    if encoding.scaling:
        changed = enumerate(encoding.scaling.are_changed)
        scaled = [encoding.input_name(i) for i, is_changed in changed if is_changed]
        lines.append(f"scaled before the first layer: {_listed(scaled) or 'none yet'}")
        if encoding.clips:
            lines.append(f"then clipped to at most {encoding.scaling.clip:g} either way")
    return lines


def _describe_column(column: Column) -> str:
    name = printable(column.name)
    if column.kind == "category":
        return f"{name} ({len(column.levels)} levels)"
    return name if column.kind == "number" else f"{name} ({column.kind})"


def _describe_target(target: Target) -> str:
    name, labels = printable(target.name), [printable(str(label)) for label in target.classes]
    return f"{name} ({_listed(labels)})" if labels else name


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
