"""Dates and times, as days since 1970. One with a time zone is counted in UTC.

Patterns only tell which form a text has, so that a column of words is dismissed quickly.
`datetime` does the reading.
"""

import math
import re
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY = timedelta(days=1)

# strptime's %b and %B follow the process's locale, so a name is swapped for its number first.
# After each English name come those of other languages that share its abbreviation.
_MONTH_NAMES = (
    "january januari januarie januara januaro janeiro janvier janvaris janar janwari",
    "february febuary februari februarie februaris februara februaro febrero febreiro febbraio",
    "march mars marts marta marto martie martius marzo marca marco marcius marzec marec maret",
    "april aprile aprilie aprill aprilis aprila aprilo aprel",
    "may mayo mayis",
    "june junio junho junijs junija junius juna juny",
    "july julio juliol julho julijs julija julius julai",
    "august augusti augustus augusts augusta augusto augusztus",
    "september septembre septembar septembra septembri septembro",
    "october octobre octubre octombrie",
    "november novembre novembar novembra novembri novembro noviembre",
    "december decembre decembar decembra decembrie decembro",
)
_MONTH_NUMBERS = {
    name[:length]: str(number)
    for number, names in enumerate(_MONTH_NAMES, start=1)
    for name in names.split()
    for length in range(3, len(name) + 1)
}
"""A name may be cut anywhere after its third letter: Sep, Sept or September."""

# strptime keeps five formats compiled, and a sixth makes it drop them all. These are enough
# because it is given the fields without their punctuation.
_YMD = "%Y %m %d"
_DMY = "%d %m %Y"
_MDY = "%m %d %Y"
_DMY_SHORT = "%d %m %y"
_MDY_SHORT = "%m %d %y"


class _Form:
    """One way to write a date: its shape, and strptime's format for its three fields.

    A shape that does not show whether the day or the month comes first has a format for each.
    """

    def __init__(self, shape: str, *formats: str, may_start_with_year: bool = False) -> None:
        self.shape = re.compile(rf"{shape}(?!\d)")
        self.formats = formats
        self.may_start_with_year = may_start_with_year


_FORMS = (
    _Form(r"\d{4}([-/.])\d\d?\1\d\d?", _YMD),  # 2024-12-31
    _Form(r"\d\d?\.\d\d?\.\d{4}", _DMY),  # 31.12.2024
    # 31.12.24 or 24.12.31, but not a version such as 1.2.10
    _Form(r"\d\d\.\d\d\.\d\d", _DMY_SHORT, may_start_with_year=True),
    _Form(r"\d\d?([-/])\d\d?\1\d{4}", _DMY, _MDY),  # 31/12/2024 or 12/31/2024
    # 31/12/24, 12/31/24 or 24/12/31
    _Form(r"\d\d?([-/])\d\d?\1\d\d", _DMY_SHORT, _MDY_SHORT, may_start_with_year=True),
    _Form(r"\d\d?[- ][a-z]{3,9}\.?[- ]\d{4}", _DMY),  # 31 Dec 2024
    _Form(r"\d\d?[- ][a-z]{3,9}\.?[- ]\d\d", _DMY_SHORT),  # 31-Dec-24
    _Form(r"[a-z]{3,9}\.? \d\d?,? \d{4}", _MDY),  # December 31, 2024
    _Form(r"[a-z]{3,9}\.? \d\d?,? \d\d", _MDY_SHORT),  # Dec. 31 24
)
_FIELD = re.compile(r"\d+|[a-z]+")
_CLOCK = re.compile(
    r"(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<seconds>(?:[0-5]\d|60)(?:\.\d+)?))?"  # 60 is a leap second.
    r" ?(?P<half>am|pm)?"
    r" ?(?:z|utc|(?P<offset>[-+]\d\d(?::?[0-5]\d)?))?"
)
_CLOCK_AFTER_DATE = re.compile(rf"(?:t|,? ){_CLOCK.pattern}")


class Days(NamedTuple):
    """Days since 1970 under each way to read 01/02/03, or NaN where that gives no date."""

    day_first: float
    month_first: float
    year_first: float


_NO_DATE = Days(math.nan, math.nan, math.nan)


def days(value: object) -> Days:
    """Read text, a `date`, a `datetime` or a `time`. A time alone is a share of the first day."""
    if isinstance(value, str):
        return _from_text(value)
    if isinstance(value, time):
        return _from_text(value.isoformat())
    if isinstance(value, datetime):
        moment = value if value.tzinfo else value.replace(tzinfo=UTC)
        count = (moment - _EPOCH) / _DAY
    elif isinstance(value, date):
        count = (value - _EPOCH.date()) / _DAY
    else:
        return _NO_DATE
    return Days(count, count, count)


def is_date(value: object) -> bool:
    """Whether any way to read the value gives a date or a time."""
    return not all(map(math.isnan, days(value)))


def as_text(count: float) -> str:
    """Days since 1970 as a message shows them: the date, or for the first day the time."""
    first, last = days(date.min).day_first, days(date.max).day_first
    moment = _EPOCH + min(max(count, first), last) * _DAY
    return f"{moment:%H:%M}" if 0 < count < 1 else moment.date().isoformat()


def _from_text(text: str) -> Days:
    text = text.lower()
    if not text.isascii():  # strptime knows no other digits, such as Arabic or full-width ones.
        text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    for form in _FORMS:
        written = form.shape.match(text)
        if written:
            return _from_date(written[0], text[written.end() :], form)
    clock = _time_of_day(_CLOCK.fullmatch(text))
    if clock is None:
        return _NO_DATE
    count = clock / _DAY
    return Days(count, count, count)


def _from_date(written: str, rest: str, form: _Form) -> Days:
    """Read a date that is `written` in that form. The `rest` of its cell may only be a time."""
    clock = _time_of_day(_CLOCK_AFTER_DATE.fullmatch(rest)) if rest else timedelta(0)
    if clock is None:
        return _NO_DATE
    fields = [_MONTH_NUMBERS.get(field, field) for field in _FIELD.findall(written)]
    counts = [_count(fields, date_format, clock) for date_format in form.formats]
    if form.may_start_with_year:
        year_first = _count(fields[::-1], _DMY_SHORT, clock)
    else:
        year_first = counts[0] if len(counts) == 1 else math.nan
    return Days(day_first=counts[0], month_first=counts[-1], year_first=year_first)


def _count(fields: list[str], date_format: str, clock: timedelta) -> float:
    try:
        day = datetime.strptime(" ".join(fields), date_format).date()
    except ValueError:
        return math.nan
    return (day - _EPOCH.date() + clock) / _DAY


def _time_of_day(clock: re.Match[str] | None) -> timedelta | None:
    """The time since midnight in UTC, or None if there is no such time."""
    if clock is None:
        return None
    hour = int(clock["hour"])
    # strptime's %p follows the locale too, and many locales have no am or pm.
    if clock["half"] == "pm" and hour < 12:
        hour += 12
    elif clock["half"] == "am" and hour == 12:
        hour = 0
    elif clock["half"] == "am" and hour > 12:
        return None
    offset = clock["offset"] or "Z"
    try:
        moment = datetime.fromisoformat(f"1970-01-01T{hour:02}:{clock['minute']}{offset}")
    except ValueError:
        return None
    # fromisoformat would refuse a leap second, and cut a long fraction short of rounding it.
    return moment - _EPOCH + timedelta(seconds=float(clock["seconds"] or 0))
