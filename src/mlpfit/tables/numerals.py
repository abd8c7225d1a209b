"""Numbers as people and spreadsheets write them: 1,234.5 and 1.234,5 and $12 and 7% and (3)."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

MARKS = ".,"
"""The decimal marks. Whichever is not decimal may group thousands."""
_MARKS_WANTED = 50
"""So many numbers are enough to show which mark a column uses."""
_MAX_LENGTH = 400
"""Longer text is prose, and not worth normalizing and matching."""
_MAX_INT_BITS = 1000
"""`float` raises for an integer not much longer than this."""

_CURRENCY = "[A-Z]{0,2}[$¢-¥฿₠-₿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD"
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_SIGNS = {"": 1, "+": 1, "-": -1, "()": -1}
"""Accountants put a negative amount in brackets."""
_WITH_UNIT = re.compile(
    r"[<>~≈]? ?[-+]?\d[\d.,]{0,30} ?(?P<unit>[^\d\s][^\d]{0,11}\d?)"  # 5 kg or 80 m2
    r"|[<>~≈] ?\d[\d.,]*"  # <0.1
)


class Numeral(NamedTuple):
    """A number, and the unit that it was written with."""

    value: float
    unit: str
    """A currency sign, "%" or nothing."""


def _plain_pattern(decimal: str) -> re.Pattern[str]:
    """A number as a program writes it, which `float` can read."""
    return re.compile(rf"-?\d+(?:[{decimal}]\d+)?{_EXPONENT}|[-+]?inf(?:inity)?", re.IGNORECASE)


def _formatted_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    """A number with grouped digits, a unit on either side, and a sign in any of three places."""
    between_groups = f"[{thousands} '\N{RIGHT SINGLE QUOTATION MARK}]"
    # Inner groups have two digits in India: 12,34,567.
    grouped = rf"[1-9]\d{{0,2}}(?:{between_groups}\d{{2,3}})*{between_groups}\d{{3}}"
    digits = rf"(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+){_EXPONENT}"
    return re.compile(
        rf"(?P<outer_sign>[-+(]?) ?(?P<prefix>{_CURRENCY}|) ?(?P<inner_sign>[-+(]?)"
        rf"(?P<digits>{digits}) ?(?P<suffix>{_CURRENCY}|%|)(?P<last_sign>[-)]?)"
    )


_PLAIN = {mark: _plain_pattern(mark) for mark in MARKS}
_FORMATTED = {".": _formatted_pattern(".", ","), ",": _formatted_pattern(",", ".")}


def parse(text: str, decimal: str) -> Numeral | None:
    """The number that `text` spells with that decimal mark, if it spells one."""
    if _PLAIN[decimal].fullmatch(text):
        return Numeral(float(text.replace(",", ".")), "")
    if len(text) > _MAX_LENGTH:
        return None
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    match = _FORMATTED[decimal].fullmatch(text)
    if match is None:
        return None
    outer_sign, prefix, inner_sign, digits, suffix, last_sign = match.groups()
    sign = _SIGNS.get(outer_sign + inner_sign + last_sign)
    if sign is None or (prefix and suffix):
        return None
    ungrouped = re.sub(rf"[^\deE+\-{decimal}]", "", digits).replace(",", ".")
    value = _from_percent(ungrouped) if suffix == "%" else float(ungrouped)
    return Numeral(sign * value, prefix or suffix)


def _from_percent(digits: str) -> float:
    if "e" in digits.lower():
        return float(digits) / 100
    # A spreadsheet shows 0.07 as 7%. Moving the point in the text keeps the very same float.
    return float(digits + "e-2")


def has_mark(text: str) -> bool:
    return "." in text or "," in text


def decimal_marks(texts: Iterable[str]) -> list[str]:
    """The marks of the first texts that are a number under only one of the two."""
    found = []
    for text in filter(has_mark, texts):
        possible = [mark for mark in MARKS if parse(text, mark)]
        if len(possible) == 1:
            found.append(possible[0])
        if len(found) == _MARKS_WANTED:
            break
    return found


def commonest_mark(marks: list[str]) -> str | None:
    """The point wins a tie."""
    return max(MARKS, key=marks.count) if marks else None


def is_ambiguous(text: str) -> bool:
    """Whether the two marks give two different numbers, as they do for 1,234."""
    return has_mark(text) and all(parse(text, mark) for mark in MARKS)


def unit_of(cell: object) -> str | None:
    """The word in 5 kg, or nothing for <0.1. None unless the cell is an amount of such a kind."""
    match = _WITH_UNIT.fullmatch(cell) if isinstance(cell, str) else None
    if match is None:
        return None
    unit = match["unit"] or ""
    is_code = unit.startswith(("-", "_")) and unit[1:].isupper()  # 1000-AB
    return None if is_code else unit


def is_number(cell: object) -> bool:
    """Whether the cell is a number, or spells one with either decimal mark."""
    if isinstance(cell, str):
        return any(parse(cell.strip(), mark) for mark in MARKS)
    return isinstance(cell, int | float)


def from_cell(cell: object, decimal: str) -> Numeral | None:
    """The number in a cell of any type, if it holds one. A duration counts in seconds."""
    if isinstance(cell, str):
        return parse(cell, decimal)
    if isinstance(cell, timedelta):
        return Numeral(cell.total_seconds(), "")
    if isinstance(cell, int) and cell.bit_length() > _MAX_INT_BITS:
        return Numeral(math.inf, "")
    if hasattr(cell, "__float__"):
        return Numeral(float(cell), "")
    return None
