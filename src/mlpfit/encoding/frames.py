"""The column names of the frames that a net was fitted to, which put later frames in order.

Such a net takes plain numbers, unlike one with `Columns`, so other names only earn a warning.
"""

from collections.abc import Sequence

from mlpfit.base.arrays import is_shards
from mlpfit.base.errors import quote, warn
from mlpfit.base.types import DataLike
from mlpfit.encoding.part import Part
from mlpfit.tables.sources import is_labelled_row


class FrameNames(Part, frozen=True):
    """The names of a net's inputs and outputs, on each side that was given a frame."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


NO_FRAME_NAMES = FrameNames()


def learn(given: DataLike, width: int) -> tuple[str, ...]:
    """The names of a frame of that width, or of a first shard, if they can tell columns apart."""
    names = _names_of(given[0] if is_shards(given) else given)
    return tuple(names) if len(names) == len(set(names)) == width else ()


def in_order(given: DataLike, names: Sequence[str], place: str) -> DataLike:
    """A frame, a row of one or shards, with just the columns of `names` and in their order."""
    if not names:
        return given
    if is_shards(given):
        return [in_order(shard, names, f"{place}[{i}]") for i, shard in enumerate(given)]
    found = _names_of(given)
    if not found or not are_matched(found, names, place) or found == list(names):
        return given
    return given.select(list(names)) if _is_arrow(given) else given[list(names)]


def are_matched(found: Sequence[str], names: Sequence[str], place: str) -> bool:
    """Whether all of `names` are among those `found`. If not, a warning says what happens."""
    present = set(found)
    absent = [name for name in names if name not in present]
    if absent:
        warn(
            f"{place} has the columns {quote(list(found))}, but the net was fitted to "
            f"{quote(list(names))}. As {quote(absent[0])} is not there, they are taken in order."
        )
    return not absent


def _names_of(given: DataLike) -> list[str]:
    """An array has none, and nor has a frame that numbers its columns."""
    if is_labelled_row(given):
        names = list(given.index)
    elif _is_arrow(given):
        names = given.column_names
    else:
        names = list(getattr(given, "columns", ()))
    return names if all(isinstance(name, str) for name in names) else []


def _is_arrow(given: DataLike) -> bool:
    return hasattr(type(given), "column_names")
