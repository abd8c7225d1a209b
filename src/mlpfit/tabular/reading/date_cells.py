"""A column of dates: settling its order, its century and its zone, and reading it."""

import math
from functools import cached_property
from itertools import compress

import numpy as np

from mlpfit.base.types import Doubles, Mask
from mlpfit.net.names import UNSETTLED, Notation
from mlpfit.tabular.reading import dates
from mlpfit.tabular.reading.cells import Cells
from mlpfit.tabular.reading.dates import ORDERS, SEVERAL_ZONES, USUAL_CENTURY

_DAYS_A_YEAR = 365.2425
_MANY_YEARS = 12
"""More two-digit years than this, all from 1 to 31, may well be days of the month."""
_TIGHTER = 4
"""The year is last if that gives the dates a span so many times shorter than if it were first."""


class DateCells:
    """Cells that are read as days since 1970. Times with a zone count in UTC."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._readings: dict[tuple[str, int], Doubles] = {}

    @property
    def as_days(self) -> Doubles:
        """Each of the distinct values in the order that makes the most of them dates, or NaN."""
        return self._days(self._fullest_orders(USUAL_CENTURY)[0], USUAL_CENTURY)

    @property
    def are_dates(self) -> bool:
        """Whether each value is a date in some order."""
        orders = ORDERS if self._are_open.any() else ORDERS[:1]
        return not np.isnan([self._days(order, USUAL_CENTURY) for order in orders]).all(0).any()

    def notation(self) -> Notation:
        """The order, century and zone that these cells settle, to store with the net."""
        cells, dayfirst = self._cells, self._cells.context.options.dayfirst
        order = None if dayfirst is None else ORDERS[not dayfirst]
        if cells.array.dtype.kind == "M":
            days, zones, short_years = self._typed_days(), {cells.zone} - {""}, []
        else:
            if self._are_open.any():
                order = self._order(UNSETTLED, USUAL_CENTURY)
            days = self._days(order or ORDERS[0], USUAL_CENTURY)
            self._refuse_strays(days, order)
            zones = {each.zone for each in cells.as_dates if each and each.zone}
            years = [each.year(order or ORDERS[0]) if each else "" for each in cells.as_dates]
            short_years = [int(year) for year in years if len(year) == 2]
        if short_years:
            # Jan-15 is a month and a year, unless its numbers run as the days of a month do.
            are_months = all(each and each.orders == ("my",) for each in cells.as_dates)
            distinct = set(short_years)
            if are_months and len(distinct) > _MANY_YEARS and distinct <= set(range(1, 32)):
                raise cells.fault(
                    0, "which may end in a day or a year. Write it with a year of four digits"
                )
            century = dates.century_of(short_years)
            if century is None:
                code = years.index(f"{short_years[0]:02}")
                raise cells.fault(
                    code,
                    f"which may be in 19{years[code]} or in 20{years[code]}. Write the years "
                    "with four digits",
                )
        else:
            known = days[~np.isnan(days)]
            middle = np.quantile(known, [0.05, 0.95]).mean() if len(known) else 0
            century = dates.century_around(1970 + middle / _DAYS_A_YEAR)
        zone = SEVERAL_ZONES if len(zones) > 1 else max(zones, default=None)
        if zone is None and (days > np.floor(days)).any():  # Among whole days, hours hardly count.
            zone = ""
        # Times of day with no date may as well be durations, of which a later one may be longer.
        unit = cells.unit() if cells.array.dtype == object and (days < 1).all() else ""
        return Notation(unit=unit or None, order=order, century=century, zone=zone)  # type: ignore[arg-type]

    def days(self, known: Notation) -> Doubles:
        """Each row's days. A value that is no date or time is an error."""
        cells, century = self._cells, known.century or USUAL_CENTURY
        order = known.order or ORDERS[0]
        if known.unit and cells.unit() == known.unit and not np.isnan(cells.as_numbers).any():
            return cells.numbers() / dates.SECONDS_A_DAY
        if cells.array.dtype.kind == "M":
            days = self._typed_days()
            zones = np.full(len(days), cells.zone)
        else:
            if self._are_open.any():
                order = self._order(known, century)
            self._refuse_strays(self._days(order, century), order)
            days = cells.spread(self._days(order, century))
            zones = np.array([*(each.zone for each in cells.as_dates if each), ""])[cells.codes]
        for sentinel in filter(None, map(dates.parse, cells.missing.given)):
            days[np.floor(days) == sentinel.days(order, century)] = np.nan
        return self._in_zone(days, zones, known.zone)

    def _in_zone(
        self, days: Doubles, zones: np.typing.NDArray[np.str_], known: str | None
    ) -> Doubles:
        """Days in UTC. A time with no zone is in training's `known` zone, or else in UTC."""
        is_known = ~np.isnan(days)
        if known is None:
            return days
        if not known:
            is_elsewhere = is_known & (zones != "") & (zones != "UTC")
            if is_elsewhere.any():
                raise self._cells.fault_in_row(
                    int(is_elsewhere.argmax()),
                    f"in the zone {zones[is_elsewhere.argmax()]}, but the times of training had no "
                    "zone. Give it as they were, on the same clock and without a zone",
                )
            return days
        is_local = is_known & (zones == "")
        if is_local.any():
            zone = dates.zone_named(known)
            if zone is None:
                raise self._cells.fault_in_row(
                    int(is_local.argmax()),
                    "which has no zone, unlike the times of training. Add one, such as +02:00",
                )
            distinct, places = np.unique(days[is_local], return_inverse=True)
            days[is_local] = np.array([dates.in_utc(day, zone) for day in distinct])[places]
        return days

    def _order(self, known: Notation, century: int) -> str:
        """The order of day, month and year that an option, the cells or training settles."""
        cells, dayfirst = self._cells, self._cells.context.options.dayfirst
        orders = self._fullest_orders(century)
        if dayfirst is not None or known.order in orders:
            return known.order if known.order in orders else orders[0]
        first = self._days(orders[0], century)
        self._refuse_strays(first, known.order)
        if known.order:
            usual = self._days(known.order, century)
            is_ambiguous = _differ(first, usual)
            if is_ambiguous.any() and not cells.overrule(np.isnan(usual), is_ambiguous):
                self._refuse_strays(usual, known.order)
        # Few people put the month first among dots.
        open_values = compress(cells.values, self._are_open)
        if orders[0] == "dmy" and all("." in value[:3] for value in open_values):
            orders = [order for order in orders if order != "mdy"]
        for rival in orders[1:]:
            other = self._days(rival, century)
            is_ambiguous = _differ(first, other)
            is_ruled_out = rival == "ymd" and np.ptp(other) > _TIGHTER * np.ptp(first)
            if is_ambiguous.any() and not is_ruled_out:
                code = int(is_ambiguous.argmax())
                raise cells.fault(
                    code,
                    f"which may be {dates.as_text(first[code])} or {dates.as_text(other[code])}. "
                    "Give dayfirst, or write it as 2024-12-31",
                )
        return orders[0]

    def _fullest_orders(self, century: int) -> list[str]:
        """Of the orders that `dayfirst` allows, those that make the most values dates."""
        dayfirst = self._cells.context.options.dayfirst
        allowed = ORDERS if dayfirst is None else ORDERS[:1] if dayfirst else ORDERS[1:]
        if not self._are_open.any():
            return list(ORDERS[:1])
        strays = {order: np.isnan(self._days(order, century)).sum() for order in allowed}
        return [order for order in allowed if strays[order] == min(strays.values())]

    def _days(self, order: str, century: int) -> Doubles:
        """Each of the distinct values as days, or NaN if it is no date in that order."""
        if (order, century) not in self._readings:
            days = [
                each.days(order, century) if each else math.nan for each in self._cells.as_dates
            ]
            self._readings[order, century] = np.array(days, float)
        return self._readings[order, century]

    def _typed_days(self) -> Doubles:
        """Each row's days, for a column of `datetime64`."""
        return (self._cells.array - np.datetime64(0, "D")) / np.timedelta64(1, "D")

    def _refuse_strays(self, days: Doubles, order: str | None) -> None:
        like = {"dmy": " or 31/12/2024", "mdy": " or 12/31/2024"}.get(order or "", "")
        self._cells.refuse_strays(days, f"a date such as 2024-12-31{like}")

    @cached_property
    def _are_open(self) -> Mask:
        """Which values have a form that does not show the order."""
        return np.array(
            [each is not None and len(each.orders) > 1 for each in self._cells.as_dates], bool
        )


def _differ(one: Doubles, other: Doubles) -> Mask:
    """Unlike `!=`, this is false beside a NaN."""
    return (one < other) | (one > other)
