"""Dates and times, as days since 1970. One with a time zone is counted in UTC."""

import re
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?P<name>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_TIME = (
    r"(?:(?:T|,? )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:Z|UTC|(?P<zone>[-+]\d\d(?::?\d\d)?))?)?"
)
_FORMS = [
    re.compile(day + _TIME, re.IGNORECASE)
    for day in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
        r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",
        rf"(?P<first>\d\d?)([-/])(?P<other>\d\d?)\2{_YEAR}",
        rf"(?P<day>\d\d?)[- ]{_MONTH}[- ]{_YEAR}",
        rf"{_MONTH} (?P<day>\d\d?),? {_YEAR}",
    )
]


def days(value: Any, *, dayfirst: bool) -> float | None:
    """None if `value` is no date. `dayfirst` says how to read 01/02/2024."""
    if isinstance(value, time) or (isinstance(value, str) and re.match(r"\d\d?:", value)):
        value = f"1970-01-01 {value}"  # A time of day is a share of the first day.
    if isinstance(value, str):
        value = _parse(value, dayfirst)
    if isinstance(value, datetime):
        moment = value if value.tzinfo else value.replace(tzinfo=UTC)
        return (moment - _EPOCH) / timedelta(days=1)
    return float((value - _EPOCH.date()).days) if isinstance(value, date) else None


def _parse(text: str, dayfirst: bool) -> datetime | None:
    if not (match := next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)):
        return None
    parts = {key: part for key, part in match.groupdict().items() if part}
    if "first" in parts:
        pair = parts["first"], parts["other"]
        parts["day"], parts["month"] = pair if dayfirst else pair[::-1]
    month = _MONTHS.index(parts["name"].lower()) + 1 if "name" in parts else int(parts["month"])
    year, hour = int(parts["year"]), int(parts.get("hour", 0))
    if len(parts["year"]) == 2:
        year += 1900 if year >= 69 else 2000  # As POSIX has it.
    if "half" in parts:
        hour = hour % 12 + 12 * (parts["half"].lower() == "pm")
    try:
        moment = datetime(year, month, int(parts["day"]), hour, int(parts.get("minute", 0)))
        moment = datetime.fromisoformat(moment.isoformat() + parts.get("zone", "Z"))
        return moment + timedelta(seconds=float(parts.get("second", 0)))
    except (ValueError, OverflowError):
        return None
