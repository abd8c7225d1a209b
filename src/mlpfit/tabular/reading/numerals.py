"""Numbers as people and spreadsheets write them: 1,234.5 and 1.234,5 and $12 and 7% and (3).

A duration is a number of seconds. `cells.js` is given the same patterns.
"""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

import numpy as np

MARKS = ".,"
"""The decimal marks. Whichever is not decimal may group thousands."""
_MARKS_WANTED = 50
"""So many numbers are enough to show which mark a column uses."""
_MAX_LENGTH = 400
"""Longer text is prose, and not worth normalizing and matching."""
EXACT_INTEGERS = 2**53
"""From here on, a float no longer tells whole numbers apart."""
_MAX_INT_BITS = 1000
"""`float` raises for an integer not much longer than this."""

_CURRENCY = "[A-Z]{0,2}[$¢-¥฿₠-₿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD"
_EXPONENT = r"(?:[eE][-+]?\d+)?"
SIGNS = {"": 1, "+": 1, "-": -1, "()": -1}
"""Accountants put a negative amount in brackets."""
_WITH_UNIT = re.compile(
    r"[<>~≈]? ?[-+]?\d[\d.,]{0,30} ?(?P<unit>[^\d\s][^\d]{0,11}\d?)"  # 5 kg or 80 m2
    r"|[<>~≈] ?\d[\d.,]*"  # <0.1
    r"|(?P<sign>[^\x00-\x7f]) ?\d[\d.,]*"  # £12, if it was decoded wrongly
)
_MAY_BE_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![\d.,])")
_ONE_MARK = re.compile(r"[^.,]*[.,](?!\d{3}(?!\d))[^.,]*")
_WHOLE = re.compile(r"([-+]?\d+)(?:\.0*)?")

DURATION, SHORT_DURATION = "h:mm:ss", "h:mm"
"""Units. They are kept apart, as 45:30 may also be minutes and seconds."""
DURATIONS = (
    # 76:05:06, or 3 days 04:05:06 as pandas and Python write it, where only the days have a sign
    r"(?:(-?\d+) days?(?:,? \+?(?=\d)|$)|(-)?(?=\d))"
    r"(?:(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?)?",
    r"(\d+)\.()(\d\d):([0-5]\d):([0-5]\d(?:\.\d+)?)",  # 3.04:05:06, as .NET writes it
    r"()()()(\d+):([0-5]\d\.\d+)",  # A lap of 1:23.456
    # ISO 8601's P3DT4H5M6S
    r"P(?=.*\d)(?:(-?\d+)D)?()(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?)?",
)
"""Each has groups for the days, a sign, and the hours, minutes and seconds."""
_DURATIONS = list(map(re.compile, DURATIONS))


class Numeral(NamedTuple):
    """A number, and the unit that it was written with."""

    value: float
    unit: str
    """A currency, "%", a kind of duration, or nothing."""


def _formatted_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    """A number with grouped digits, a unit on either side, and a sign in any of three places."""
    between_groups = f"[{thousands} '\N{RIGHT SINGLE QUOTATION MARK}]"
    # Inner groups have two digits in India: 12,34,567.
    grouped = rf"[1-9]\d{{0,2}}(?:{between_groups}\d{{2,3}})*{between_groups}\d{{3}}"
    digits = rf"(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+){_EXPONENT}"
    return re.compile(rf"([-+(]?) ?({_CURRENCY}|) ?([-+(]?)({digits}) ?({_CURRENCY}|%|)([-)]?)")


_PLAIN = {
    mark: re.compile(rf"-?\d+(?:[{mark}]\d+)?{_EXPONENT}|[-+]?inf(?:inity)?", re.IGNORECASE)
    for mark in MARKS
}
"""A number as a program writes it, which `float` can read."""
FORMATTED = {".": _formatted_pattern(".", ","), ",": _formatted_pattern(",", ".")}


def parse(text: str, decimal: str) -> Numeral | None:
    """The number that `text` spells with that decimal mark, if it spells one."""
    if _PLAIN[decimal].fullmatch(text):
        return Numeral(float(text.replace(",", ".")), "")
    if len(text) > _MAX_LENGTH:
        return None
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    match = FORMATTED[decimal].fullmatch(text)
    if match is None:
        return _duration(text)
    outer_sign, prefix, inner_sign, digits, suffix, last_sign = match.groups()
    sign = SIGNS.get(outer_sign + inner_sign + last_sign)
    if sign is None or (prefix and suffix):
        return None
    ungrouped = re.sub(rf"[^\deE+\-{decimal}]", "", digits).replace(",", ".")
    if suffix != "%":
        value = float(ungrouped)
    elif "e" in ungrouped.lower():
        value = float(ungrouped) / 100
    else:  # A spreadsheet shows 0.07 as 7%. Moving the point in the text keeps the very same float.
        value = float(ungrouped + "e-2")
    return Numeral(sign * value, prefix or suffix)


def _duration(text: str) -> Numeral | None:
    for pattern in _DURATIONS:
        if match := pattern.fullmatch(text):
            days, minus, *clock = match.groups()
            hours, minutes, seconds = (float(part or 0) for part in clock)
            value = 86400 * float(days or 0) + 3600 * hours + 60 * minutes + seconds
            is_short = text.count(":") == 1 and not (days or clock[-1])
            return Numeral(-value if minus else value, SHORT_DURATION if is_short else DURATION)
    return None


def has_mark(text: str) -> bool:
    return "." in text or "," in text


def shown_mark(texts: Iterable[str]) -> str | None:
    """The commoner mark among the first texts that only one mark can read. A point wins a tie."""
    found = []
    for text in filter(has_mark, texts):
        possible = [mark for mark in MARKS if parse(text, mark)]
        if len(possible) == 1:
            found.append(possible[0])
        if len(found) == _MARKS_WANTED:
            break
    return max(MARKS, key=found.count) if found else None


def may_be_a_typo(text: str) -> bool:
    """Whether a number that shows its mark may be mistyped, as 12,5 may be among 5,365 and 1,200.

    0,125 and 1,200.5 are not suspect, as they have three digits after a mark like the others.
    """
    return _ONE_MARK.fullmatch(text) is not None


def is_ambiguous(cell: object) -> bool:
    """Whether the two marks give two different numbers, as they do for 1,234."""
    if not (isinstance(cell, str) and _MAY_BE_GROUPED.search(cell)):
        return False
    return all(parse(cell, mark) for mark in MARKS)


def number_key(cell: object, decimal: str) -> str | None:
    """The same text for every spelling of a number, with all the digits of a whole one."""
    numeral = from_cell(cell, decimal)
    if numeral is None or not math.isfinite(numeral.value):
        return None
    value, unit = numeral
    if not value.is_integer():
        return np.format_float_scientific(value, trim="-", exp_digits=1) + unit
    whole = _WHOLE.fullmatch(str(cell)) if abs(value) >= EXACT_INTEGERS else None
    return f"{int(whole[1] if whole else value)}{unit}"


def unit_of(cell: object) -> str | None:
    """The word in 5 kg, empty text for <0.1, or None for a cell that is neither kind of amount."""
    match = _WITH_UNIT.fullmatch(cell) if isinstance(cell, str) else None
    if match is None:
        return None
    unit = match["unit"] or match["sign"] or ""
    is_code = unit.startswith(("-", "_")) and unit[1:].isupper()  # 1000-AB
    return None if is_code else unit


def is_number(cell: object) -> bool:
    """Whether the cell is a number, or spells one with either decimal mark."""
    if isinstance(cell, str):
        return any(parse(cell.strip(), mark) for mark in MARKS)
    return isinstance(cell, int | float | timedelta)


def from_cell(cell: object, decimal: str) -> Numeral | None:
    """The number in a cell of any type, if it holds one."""
    if isinstance(cell, str):
        return parse(cell, decimal)
    if isinstance(cell, timedelta):
        return Numeral(cell.total_seconds(), DURATION)
    if isinstance(cell, int) and cell.bit_length() > _MAX_INT_BITS:
        return Numeral(math.inf, "")
    if hasattr(cell, "__float__"):
        return Numeral(float(cell), "")
    return None


def from_cell_with_either_mark(cell: object) -> Numeral | None:
    """For a cell whose column has not settled its decimal mark. The point is tried first."""
    return from_cell(cell, ".") or from_cell(cell, ",")
