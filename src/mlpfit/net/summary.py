"""The table that `Net.summary` gives."""

from mlpfit.net.dense import Dense, training_options
from mlpfit.net.errors import printable


class Summary(str):
    """Text that a prompt or a notebook shows as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def summarize(inputs: int, layers: tuple[Dense, ...]) -> Summary:
    rows = [("layer", "shape", "activation", "parameters", "options")]
    total = trainable = 0
    for i, layer in enumerate(layers):
        size = (inputs + layer.use_bias) * layer.units
        total += size
        trainable += size * layer.trainable
        options = training_options(layer) | ({"residual": True} if layer.residual else {})
        name = printable(str(options.pop("name", i)))
        listed = ", ".join(f"{key}={value}" for key, value in options.items())
        rows.append(
            (name, f"{inputs} -> {layer.units}", str(layer.activation), f"{size:,}", listed)
        )
        inputs = layer.units
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return Summary("\n".join([*lines, f"{total:,} parameters, {trainable:,} trainable"]))
