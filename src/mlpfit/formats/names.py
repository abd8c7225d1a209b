"""Names and classes in formats that take only numbers. They travel in a note that others ignore."""

from typing import Any

from mlpfit.base.errors import InputError, quote
from mlpfit.encoding import stored as encoding_json
from mlpfit.formats.cursor import Cursor
from mlpfit.net import mlpjson
from mlpfit.net.net import Net


def taking_numbers(net: Net, taker: str) -> Net:
    """The net with its scaling folded in. One whose columns need encoding is refused."""
    for column in getattr(net._encoding.inputs, "columns", ()):
        if column.kind in ("category", "date") or column.flag:
            what = "has a flag for gaps" if column.flag else f"is a {column.kind}"
            raise InputError(
                f"{taker} cannot encode the column {quote(column.name)}, which {what}. "
                "The format 'js' can."
            )
    return net._unscaled(taker)


def note(net: Net, **more: Any) -> dict[str, Any]:
    """`{"mlpfit": ...}`, or nothing if there is nothing to say."""
    ours = encoding_json.encode(net._encoding) | {key: v for key, v in more.items() if v}
    return {"mlpfit": {"version": mlpjson.VERSION} | ours} if ours else {}


def with_note(net: Net, holder: Cursor) -> Net:
    if not holder.get("mlpfit"):
        return net
    return net._encoded(encoding_json.decode(mlpjson.our_section(holder.value)))
