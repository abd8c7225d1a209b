"""A net's names and classes, to and from formats that compute only with numbers.

In a file that we write, they travel in a note that other programs ignore.
"""

from collections.abc import Sequence
from dataclasses import replace

from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.types import Json
from mlpfit.formats.cursor import Cursor
from mlpfit.net import mlpjson
from mlpfit.net.affine import Units
from mlpfit.net.folding import without_scaling
from mlpfit.net.names import UNNAMED_TARGET, Names, Target, storable_labels
from mlpfit.net.net import Net


def taking_numbers(net: Net, taker: str) -> Net:
    """The net with its scaling folded in. One whose columns need encoding is refused."""
    inputs = net._encoding.inputs
    for column in inputs.columns if inputs else ():
        if column.kind in ("category", "date") or column.flag:
            what = "has a flag for gaps" if column.flag else f"is a {column.kind}"
            raise InputError(
                f"{taker} cannot encode the column {quote(column.name)}, which {what}. "
                "The format 'js' can, and ONNX takes the numbers of net.encode."
            )
    return without_scaling(net, taker)


def note(net: Net, layer_options: dict[str, Json] | None = None) -> dict[str, Json]:
    """`{"mlpfit": ...}`, or an empty dict if there is nothing to note."""
    encoding = replace(net._encoding, scaling=None)  # The format itself has applied that.
    ours = mlpjson.encode_encoding(encoding)
    if layer_options:
        ours["layers"] = layer_options
    return {"mlpfit": {"version": mlpjson.version_for(encoding), **ours}} if ours else {}


def with_note(net: Net, holder: Cursor) -> Net:
    """The net with what a note in `holder` says. A scaling that the format gave it is kept."""
    if not holder.get("mlpfit"):
        return net
    own, noted = net._encoding, mlpjson.decode_encoding(mlpjson.our_section(holder.value))
    units = Units(own.units.inputs or noted.units.inputs, noted.units.outputs)
    return net._replace(encoding=replace(noted, scaling=own.scaling or noted.scaling, units=units))


def with_classes(net: Net, classes: Sequence[object]) -> Net:
    """An imported classifier with its labels. It has an output for each, or one for two."""
    labels = storable_labels(classes)
    if labels is None:
        warn(
            f"A net cannot hold the classes {quote(list(classes))}, or tell them apart. It calls "
            "them 0, 1, 2 and so on, in that order."
        )
        labels = tuple(range(len(classes)))
    targets = Names((Target(UNNAMED_TARGET, labels),))
    return net._replace(encoding=replace(net._encoding, outputs=targets))
