"""The column names of the frames that a net was fitted to, which put later frames in order."""

import difflib
from collections.abc import Sequence

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import DataLike
from mlpfit.encoding.part import Part
from mlpfit.tabular.reading.sources import is_labelled_row

_LETTERS_COMPARED = 100
"""difflib is quadratic, so only the start of a long name is used to find the nearest."""


class FrameNames(Part, frozen=True):
    """The names of a net's inputs and outputs, on each side that was given a frame."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


NO_FRAME_NAMES = FrameNames()


def learn(given: DataLike, width: int) -> tuple[str, ...]:
    """The first names that tell so many columns apart: of a frame, or of its shards or rows."""
    for part in given if _lists_named_rows(given, ()) else [given]:
        names = list(map(str, _labels_of(part)))
        if len(names) == len(set(names)) == width and not is_numbering(names):
            return tuple(names)
    return ()


def in_order(given: DataLike, names: Sequence[str], place: str) -> DataLike:
    """A frame or rows of one, with just the columns of `names` and in their order."""
    if not names:
        return given
    if _lists_named_rows(given, names):
        return [in_order(row, names, f"{place}[{i}]") for i, row in enumerate(given)]
    labels = _labels_of(given, names)
    found = list(map(str, labels))
    # A lone column, such as one of classes or of an action's values, stands for no named one.
    says_nothing = len(found) == 1 < len(names) or is_numbering(found)
    if found == list(names) or (says_nothing and not set(names) <= set(found)):
        return given
    require(found, names, place)
    if isinstance(given, tuple):
        return [getattr(given, name) for name in names]
    by_name = dict(zip(found, labels, strict=True))
    wanted = [by_name[name] for name in names]
    return given.select(wanted) if _is_arrow(given) else given[wanted]


def require(found: Sequence[str], names: Sequence[str], place: str) -> None:
    """Refuse columns that lack one of `names`."""
    present, wanted = set(found), set(names)
    absent = next((name for name in names if name not in present), None)
    if absent is None:
        return
    spare = {name[:_LETTERS_COMPARED].lower(): name for name in found if name not in wanted}
    nearest = difflib.get_close_matches(absent[:_LETTERS_COMPARED].lower(), spare, n=1)
    hint = f" Is it {quote(spare[nearest[0]])}?" if nearest else ""
    raise InputError(
        f"{place} has no column {quote(absent)}.{hint} It has {quote(list(found))}, and the net's "
        f"names are {quote(list(names))}. Rename it, or pass an array in the net's order."
    )


def rows_as_dicts(given: DataLike, names: Sequence[str]) -> DataLike:
    """A row of a frame as a dict, or a list of such rows as dict rows. All else is passed on."""
    if _lists_named_rows(given, names):
        return [rows_as_dicts(row, names) for row in given]
    labels = _labels_of(given, names) if is_row(given) else ()
    return dict(zip(map(str, labels), given, strict=True)) if labels else given


def is_row(given: DataLike) -> bool:
    """Whether this is a pandas Series or a named tuple, as which a frame gives its rows."""
    if isinstance(given, tuple):
        return hasattr(given, "_fields")
    return getattr(given, "ndim", 0) == 1 and hasattr(given, "items")


def one_of_each_type(given: DataLike) -> list[DataLike]:
    """Some items of a list or a plain tuple, by which to tell quickly whether any has names."""
    if isinstance(given, list | tuple) and not is_row(given):
        return list({type(item): item for item in given}.values())
    return []


def _lists_named_rows(given: DataLike, names: Sequence[str]) -> bool:
    return any(_labels_of(row, names) for row in one_of_each_type(given))


def _labels_of(given: DataLike, names: Sequence[str] = ()) -> Sequence[object]:
    """The columns of a frame or of a row of one, as it calls them. An array has none."""
    if isinstance(given, tuple):
        return getattr(given, "_fields", ())
    if is_row(given):
        # An index of numbers counts rows, unless they are among the net's names, as years may be.
        is_named = is_labelled_row(given) or not set(names).isdisjoint(map(str, given.index))
        return list(given.index) if is_named else ()
    return given.column_names if _is_arrow(given) else list(getattr(given, "columns", ()))


def is_numbering(names: Sequence[str]) -> bool:
    """Whether they are what a frame has when it is given none."""
    return all(name == str(i) for i, name in enumerate(names))


def _is_arrow(given: DataLike) -> bool:
    return hasattr(type(given), "column_names")
