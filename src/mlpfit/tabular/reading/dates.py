"""Dates and times, as days since 1970. `cells.js` is given the same patterns."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

ORDERS = ("dmy", "mdy", "ymd")
"""The ways to read 01/02/03."""
USUAL_CENTURY = 1969
"""Two-digit years run from here, unless training has settled another start."""
SEVERAL_ZONES = "several"
_EPOCH = datetime(1970, 1, 1)
_DAY = timedelta(days=1)
SECONDS_A_DAY = _DAY.total_seconds()
_LEAST_UNUSED_YEARS = 10
_OPEN_YEARS = range(33, 55)
"""Two-digit years around these are as likely to be of births as of loans that fall due."""

# After each English name come those of other languages that share its abbreviation.
MONTH_NAMES = (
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
    name[:length]: number
    for number, names in enumerate(MONTH_NAMES, start=1)
    for name in names.split()
    for length in range(3, len(name) + 1)
}
"""A name may be cut anywhere after its third letter: Sep, Sept or September."""

_YEAR, _MONTH = r"((?:19|20)\d\d)", r"([a-z]{3,9})\.?"
FORMS = (
    *((rf"(\d{{4}}){s}(\d\d?){s}(\d\d?)", ("ymd",)) for s in ("-", "/", r"\.")),
    *((rf"(\d\d?){s}(\d\d?){s}(\d{{4}})", ORDERS[:2]) for s in ("-", "/", r"\.")),
    *((rf"(\d\d?){s}(\d\d?){s}(\d\d)", ORDERS) for s in "-/"),
    (r"(\d\d)\.(\d\d)\.(\d\d)", ORDERS),  # Not a version such as 1.2.10
    (rf"(\d\d?)[- ]{_MONTH}[- ](\d{{4}}|\d\d)", ("dmy",)),
    (rf"{_MONTH} (\d\d?),? (\d{{4}}|\d\d)", ("mdy",)),
    (rf"{_YEAR}[-/m](\d\d?)$", ("ym",)),
    (rf"{_YEAR}[- ]{_MONTH}$", ("ym",)),
    (rf"(\d\d?)[-/]{_YEAR}$", ("my",)),
    (rf"(\d\d)\.{_YEAR}$", ("my",)),
    (rf"{_MONTH}(?:[-/ ]|, ){_YEAR}$", ("my",)),
    (rf"{_MONTH}[-/ ](\d\d)$", ("my",)),  # As Excel shows a month
    (rf"{_YEAR}[- ]?q(\d)$", ("yq",)),
    (rf"q(\d)[-/ ]{_YEAR}$", ("qy",)),
    (rf"{_YEAR}-?w(\d\d)$", ("yw",)),
)
"""Each way to write a date, with what its fields may be: year, quarter, month, week or day."""
CLOCK = (
    r"(\d\d?):([0-5]\d)(?::((?:[0-5]\d|60)(?:\.\d+)?))?"  # 60 is a leap second.
    r" ?(am|pm)? ?(z|utc|[-+](?:[01]\d|2[0-3])(?::?[0-5]\d)?)?"
)
_FORMS = [(re.compile(rf"{form}(?!\d)"), orders) for form, orders in FORMS]
_ANY_FORM = re.compile("|".join(form for form, _ in FORMS))
_CLOCK, _CLOCK_AFTER_DATE = re.compile(CLOCK), re.compile(rf"(?:t|,? ){CLOCK}")


class Written(NamedTuple):
    """A date as its cell has it, which may leave the order, the century and the zone open."""

    fields: tuple[str, ...]
    orders: tuple[str, ...]
    seconds: float
    """Since midnight: in UTC if there is a `zone`, and otherwise on the clock."""
    zone: str = ""

    def days(self, order: str, century: int = USUAL_CENTURY) -> float:
        """Days since 1970, or NaN if that order gives no date. A form with one order keeps it."""
        day = _day(self.fields, self._order(order), century)
        return (day * SECONDS_A_DAY + round(self.seconds, 6)) / SECONDS_A_DAY

    def year(self, order: str) -> str:
        """The year as it is written, or empty text if the form has no such order."""
        return dict(zip(self._order(order), self.fields, strict=False)).get("y", "")

    def _order(self, order: str) -> str:
        return self.orders[0] if len(self.orders) == 1 else order if order in self.orders else ""


@lru_cache(maxsize=2**14)  # Many moments share a day.
def _day(fields: tuple[str, ...], order: str, century: int) -> float:
    parts = dict(zip(order, fields, strict=False))
    if len(parts.get("y", "")) < 2:
        return math.nan
    year = int(parts["y"])
    if len(parts["y"]) == 2:
        year = century + (year - century) % 100
    try:
        if "w" in parts:
            day = date.fromisocalendar(year, int(parts["w"]), 1)
        elif "q" in parts:
            day = date(year, 3 * int(parts["q"]) - 2, 1)
        else:
            day = date(
                year, _MONTH_NUMBERS.get(parts["m"]) or int(parts["m"]), int(parts.get("d", 1))
            )
    except ValueError:
        return math.nan
    return (day - _EPOCH.date()).days


@lru_cache(maxsize=2**14)
def _shared(fields: tuple[str, ...]) -> tuple[str, ...]:
    """One tuple for all the moments of a day, which saves most of their memory."""
    return fields


def parse(value: object) -> Written | None:
    """Read text, a `date`, a `datetime` or a period's start. A time alone is on 1970-01-01."""
    if isinstance(value, str):
        return _from_text(value)
    if isinstance(value, time):
        return _from_text(value.isoformat())
    value = getattr(value, "start_time", value)
    if not isinstance(value, date):
        return None
    fields = f"{value.year:04}", str(value.month), str(value.day)
    if not isinstance(value, datetime):
        return Written(fields, ("ymd",), 0)
    seconds = 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    offset = value.utcoffset()
    if offset is None:
        return Written(fields, ("ymd",), seconds)
    zone = getattr(value.tzinfo, "key", None) or _offset_name(offset)
    return Written(fields, ("ymd",), seconds - offset.total_seconds(), zone)


def is_date(value: object) -> bool:
    """Whether any way to read the value gives a date or a time."""
    written = parse(value)
    return written is not None and any(not math.isnan(written.days(o)) for o in written.orders)


def as_text(days: float) -> str:
    """Days since 1970 as a message shows them: the date, or on 1970-01-01 the time."""
    moment = _moment(days)
    return f"{moment:%H:%M}" if 0 < days < 1 else moment.date().isoformat()


def century_around(year: float) -> int:
    """The first of the hundred years that have this year near their middle."""
    return min(max(5 * round(year / 5) - 50, 1), 9900)


def century_of(short_years: Iterable[int]) -> int | None:
    """The start of the hundred years that keep two-digit ones together, if only one start can."""
    years = sorted(set(short_years))
    neighbours = zip(years, [*years[1:], years[0] + 100], strict=True)
    last, first = max(neighbours, key=lambda pair: pair[1] - pair[0])
    middle = ((first + last + 100) // 2) % 100
    if first - last < _LEAST_UNUSED_YEARS or middle in _OPEN_YEARS:
        return None
    return century_around(middle + (2000 if middle < _OPEN_YEARS.start else 1900))


def zone_named(name: str) -> tzinfo | None:
    """The zone with a name such as Europe/Paris, or an offset such as +02:00, if known."""
    with suppress(KeyError, ValueError, OSError):
        is_offset = name == "UTC" or name.startswith(("+", "-"))
        return _zone_of_offset(name) if is_offset else ZoneInfo(name)
    return None


def in_utc(days: float, zone: tzinfo) -> float:
    """Days on the clocks of that zone, as days in UTC. An hour that repeats is the earlier."""
    offset = zone.utcoffset(_moment(days)) or timedelta(0)
    return (round(days * SECONDS_A_DAY, 6) - offset.total_seconds()) / SECONDS_A_DAY


def _moment(days: float) -> datetime:
    first, last = ((end - _EPOCH).days for end in (datetime.min, datetime.max))
    return _EPOCH + timedelta(seconds=round(min(max(days, first), last) * SECONDS_A_DAY))


def _zone_of_offset(text: str) -> tzinfo:
    offset = "Z" if text.upper() in ("Z", "UTC") else text
    return time.fromisoformat(f"00:00{offset}").tzinfo or UTC


def _offset_name(offset: timedelta) -> str:
    hours, minutes = divmod(abs(round(offset.total_seconds() / 60)), 60)
    return f"{'-' if offset.days < 0 else '+'}{hours:02}:{minutes:02}" if offset else "UTC"


def _from_text(text: str) -> Written | None:
    text = text.lower()
    if not text.isascii():  # Other digits, such as Arabic or full-width ones
        text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    for form, orders in _FORMS if _ANY_FORM.match(text) else ():
        if written := form.match(text):
            if written.end() == len(text):
                return Written(written.groups(), orders, 0)
            clock = _CLOCK_AFTER_DATE.fullmatch(text, written.end())
            return clock and _at_time(_shared(written.groups()), orders, clock)
    clock = _CLOCK.fullmatch(text)
    return clock and _at_time(("1970", "1", "1"), ("ymd",), clock)


def _at_time(
    fields: tuple[str, ...], orders: tuple[str, ...], clock: re.Match[str]
) -> Written | None:
    hours, minutes, seconds, half, zone = clock.groups()
    hour = int(hours)
    if hour > (12 if half == "am" else 23):
        return None
    if half:
        hour = hour % 12 + 12 * (half == "pm")
    since_midnight = 3600 * hour + 60 * int(minutes) + float(seconds or 0)
    if zone is None:
        return Written(fields, orders, since_midnight)
    offset = _zone_of_offset(zone).utcoffset(None) or timedelta(0)
    return Written(fields, orders, since_midnight - offset.total_seconds(), _offset_name(offset))
