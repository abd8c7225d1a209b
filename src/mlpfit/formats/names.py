"""Names and classes in formats that take only numbers. They travel in a note that others ignore."""

from dataclasses import replace

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Json
from mlpfit.formats.cursor import Cursor
from mlpfit.net import mlpjson
from mlpfit.net.affine import Units
from mlpfit.net.folding import without_scaling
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
    """`{"mlpfit": ...}`, or nothing if there is nothing to say."""
    encoding = replace(net._encoding, scaling=None)  # The format itself has applied that.
    ours = mlpjson.encode_encoding(encoding)
    if layer_options:
        ours["layers"] = layer_options
    return {"mlpfit": {"version": mlpjson.version_for(encoding), **ours}} if ours else {}


def with_note(net: Net, holder: Cursor) -> Net:
    """The net keeps any scaling that the format itself has given it."""
    if not holder.get("mlpfit"):
        return net
    own, noted = net._encoding, mlpjson.decode_encoding(mlpjson.our_section(holder.value))
    units = Units(own.units.inputs or noted.units.inputs, noted.units.outputs)
    return net._replace(encoding=replace(noted, scaling=own.scaling or noted.scaling, units=units))
