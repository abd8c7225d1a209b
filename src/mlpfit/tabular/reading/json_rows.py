"""Finding the rows in JSON Lines, or in one JSON document."""

import io
import re

from mlpfit.base.errors import InputError, quote
from mlpfit.base.files import parse_json
from mlpfit.base.types import Json

_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_OPENING = re.compile(r"\s*[\[{]")
_LINE_AFTER_OBJECT = re.compile(r"\}[ \t]*[\r\n]\s*[^\s,\]}]")
"""Within one document, only a comma or a closing bracket can follow an object."""
_DEEPEST = 3
"""How far down in an object its rows are looked for."""


def is_json(content: str) -> bool:
    """Whether this starts with an object, or a list of them. Standard input has no name to tell."""
    return _START.match(content) is not None


def is_one_document(content: str) -> bool:
    return _OPENING.match(content) is not None and not _LINE_AFTER_OBJECT.search(content)


def of_document(content: str, *, may_be_one_row: bool) -> list[Json] | None:
    """A list's items, or those of the list of rows in an object, or else that object as one row.

    None leaves a single line of JSON Lines to be read as such.
    """
    document = parse_json(content)
    if isinstance(document, list):
        return document
    rows = None if may_be_one_row else _of_saved_frame(document)
    if rows is not None:
        return rows
    lists = _lists_of_rows(document, _DEEPEST)
    is_wrapper = bool(lists) and (len(document) == 1 or "data" in lists or not may_be_one_row)
    if not is_wrapper:
        return [document] if "\n" in content.strip() else None
    if "data" in lists:
        return lists["data"]
    if len(lists) == 1:
        return lists.popitem()[1]
    raise InputError(f"There are lists of rows under {quote(list(lists))}, but must be only one.")


def by_line(content: str) -> dict[int, Json]:
    """The object on each line that is not empty, by the number of that line."""
    rows = {}
    for number, line in enumerate(io.StringIO(content, newline=None), start=1):
        if not line.strip():
            continue
        try:
            row = parse_json(line)
        except InputError as error:
            raise InputError(f"Line {number}: {error}") from None
        if not isinstance(row, dict):
            raise InputError(f"Line {number} is {quote(row)}, but must be an object.")
        rows[number] = row
    return rows


def _of_saved_frame(document: dict[str, Json]) -> list[Json] | None:
    """The rows of a frame that was saved as columns and data, by its index, or by its columns."""
    names, data = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(data, list):
        is_even = all(isinstance(row, list) and len(row) == len(names) for row in data)
        if is_even and len(set(map(str, names))) == len(names):
            return [dict(zip(map(str, names), row, strict=True)) for row in data]
    if not document or {"input", "output"} <= document.keys():  # That is one record.
        return None
    parts = [dict(enumerate(v)) if isinstance(v, list) else v for v in document.values()]
    if not all(_holds_cells(part) and part.keys() == parts[0].keys() for part in parts):
        return None
    if all(map(str.isdecimal, document)) and not all(str(key).isdecimal() for key in parts[0]):
        return parts
    return [
        {name: part[key] for name, part in zip(document, parts, strict=True)} for key in parts[0]
    ]


def _holds_cells(part: Json) -> bool:
    return isinstance(part, dict) and not any(isinstance(v, dict | list) for v in part.values())


def _lists_of_rows(holder: dict[str, Json], depth: int) -> dict[str, list[Json]]:
    """Each list of objects by its path, such as result.records."""
    found = {}
    for key, value in holder.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            found[key] = value
        elif isinstance(value, dict) and depth > 1:
            inner = _lists_of_rows(value, depth - 1)
            found |= {f"{key}.{path}": rows for path, rows in inner.items()}
    return found
