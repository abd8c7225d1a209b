"""Finding rows that sum up other rows, such as totals and averages.

Small whole numbers often add up by accident. So each match is weighed by how likely it was to come
about by chance: its rounding, over the spread of its column. With a label such as Total, a rough
match is enough.

`ends_in_totals` finds the plainest case, which is dropped as a file is read. `summary_rows` finds
all others, which a fit leaves out and a prediction keeps.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice, product

import numpy as np

from mlpfit.base.types import Doubles, Indices, Mask
from mlpfit.tabular.reading import numerals
from mlpfit.tabular.reading.cells import UNCOMPUTED, CellArray
from mlpfit.tabular.reading.table import TEXT, Table

_FEWEST_SUMMED = 3
_LAST_ROWS = 8
"""Statistics other than sums are looked for in so many of the last rows."""
_MOST_NAMED, _MOST_TRIED = 5, 10
_NEARBY_ROWS = 256
"""The next sum is first looked for in so many rows, so that many sums take linear time."""
_SUM_TOLERANCE = 1e-3
"""Relative. The cells may have been rounded after they were added up."""
_MOST_DIGITS = 6
"""A number with more significant digits is compared by so many."""
_CHANCE = 1e-3
"""A row may be a summary if its match was less likely than this."""
_CHANCE_OF_ALL = 1e-6
"""Such rows are summaries if all of them together were less likely than this."""
_CHANCE_OF_LAST = 2e-4
"""That bound for the first and the last rows of a table, where there are few to try."""
_CHANCE_OF_SMALL_SUM = 0.01
"""The least chance of a sum that is no larger than its parts. With both signs, that is common."""

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)
_LABEL = re.compile(
    r"\b((sub-?|grand )?total[es]?|totaal|sum|summe|(zwischen|gesamt)summe|gesamt|overall"
    r"|average|avg|mean|moyenne|mittelwert|promedio)\b",
    re.IGNORECASE,
)
_UNMISTAKABLE = ("subtotal", "sub-total", "grand total", "zwischensumme")
"""These labels need no proof, as their rows may have been sorted away from their group."""
_EMPTY = "an empty cell"
_LONGEST_LABEL = 60
_LABELLED_TOLERANCE = 5e-3
_COLUMNS_WITH_LABELS = 20
"""Labels are looked for in so many of the first columns that are not numbers."""

_Statistic = Callable[[Doubles], float]
_STATISTICS: tuple[_Statistic, ...] = (
    np.mean,
    np.median,
    np.min,
    np.max,
    lambda values: float(np.std(values, ddof=1)),
    len,
)


def ends_in_totals(cells: CellArray, rows: Indices, columns: Indices) -> bool:
    """Whether the last of these rows of a file's cells is labelled Total, and holds totals.

    The label is not enough, as a firm may be called Total: the row must stand out, or add up.
    """
    if len(rows[:-1]) < 2:  # There is nothing to add up.
        return False
    label, *totals = cells[rows[-1], columns]
    if not (isinstance(label, str) and _TOTAL.fullmatch(label.strip())):
        return False
    above_label = cells[rows[:-1], columns[0]]
    if label in above_label:
        return False
    if numerals.is_number(above_label[-1]) or any(
        total in ("", UNCOMPUTED) and total not in cells[rows[:-1], column]
        for total, column in zip(totals, columns[1:], strict=True)
    ):
        return True
    for column, mark in product(columns[1:], numerals.MARKS):
        *parts, last = (numerals.parse(str(cell).strip(), mark) for cell in cells[rows, column])
        summed = sum(part.value for part in parts if part)
        if last and math.isclose(summed, last.value, rel_tol=_SUM_TOLERANCE):
            return True
    return False


def summary_rows(table: Table, numbers: Mapping[str, Doubles]) -> list[int]:
    """The rows that sum up others, going by these columns. A cell that is no number is NaN."""
    columns = list(numbers.values())
    if table.length <= _FEWEST_SUMMED or not columns:
        return []
    rows = set(_sums(columns))
    rows.update(_last_block(columns, rows))
    if _chance_of_sum(columns, 0, slice(1, None)) < _CHANCE_OF_LAST:
        rows.add(0)
    skipped = {table.find(name) for name, column in numbers.items() if not np.isnan(column).any()}
    skipped |= table.columns.repeated
    others = (name for name in table.columns if name not in skipped)
    for name in islice(others, _COLUMNS_WITH_LABELS):
        cells = table.columns[name]
        if cells.dtype in (object, TEXT):
            rows.update(_labelled(cells, columns))
    return sorted(rows)


def describe(table: Table, rows: Sequence[int], fate: str) -> list[str]:
    """A warning that says what becomes of these summary rows, or none."""
    places = "; ".join(map(table.where, rows[:_MOST_NAMED]))
    more = f"; and {len(rows) - _MOST_NAMED:,} more" if len(rows) > _MOST_NAMED else ""
    return [f"Rows that hold totals, averages or the like {fate}: {places}{more}."] if rows else []


def _labelled(cells: CellArray, columns: Sequence[Doubles]) -> Iterator[int]:
    """The rows that `cells` calls summaries, with a word such as Total or else an empty cell."""
    texts = {cell for cell in cells if isinstance(cell, str) and len(cell) <= _LONGEST_LABEL}
    word_of = {text: found[0].lower() for text in texts if (found := _LABEL.search(text))}
    stems = {text: _LABEL.sub("", text).strip(" :-()") for text in word_of}
    group_of = {text: stem for text, stem in stems.items() if stem and stem in texts}
    if not word_of and "" in texts:
        word_of = {"": _EMPTY}
    if word_of:
        yield from _borne_out(cells, word_of, columns)
    if group_of:
        # Sorting may have parted "North Total" from the rows of "North", so put it after them.
        groups = set(group_of.values())
        keys = {
            row: (group_of.get(cell, cell), cell in group_of)
            for row, cell in enumerate(cells)
            if isinstance(cell, str) and (cell in group_of or cell in groups)
        }
        order = np.array(sorted(keys, key=keys.__getitem__))
        in_order = [column[order] for column in columns]
        yield from (int(order[row]) for row in _borne_out(cells[order], word_of, in_order))


def _borne_out(
    cells: CellArray, word_of: Mapping[str, str], columns: Sequence[Doubles]
) -> Iterator[int]:
    """The rows with a word such as Total, if most rows with that word have a summary's numbers.

    An empty cell counts as such a word only if several rows with one are sums.
    """
    words = np.array([word_of.get(cell, "") if isinstance(cell, str) else "" for cell in cells])
    is_data, length = words == "", len(cells)
    for word in set(words.tolist()) - {""}:
        rows = np.flatnonzero(words == word)
        # A summary is of all rows, or of those up to the next label or the next such label.
        groups = [(np.zeros_like(rows), np.full_like(rows, length))]
        for labelled in np.flatnonzero(~is_data), rows:
            bounds, places = np.r_[-1, labelled, length], np.searchsorted(labelled, rows)
            groups += [(bounds[places] + 1, rows), (rows, bounds[places + 2])]
        proven, possible = zip(*(_sum_up(columns, is_data, rows, *g) for g in groups), strict=True)
        if word in _UNMISTAKABLE:
            yield from rows.tolist()
        fewest = _FEWEST_SUMMED if word == _EMPTY else 1
        # A table has only one or two summaries of all its rows under one word.
        evidence = proven if len(rows) < _FEWEST_SUMMED else proven[1:]
        if np.sum(evidence, axis=1).max() >= max(fewest, len(rows) / 2):
            yield from rows[np.any(possible, axis=0)].tolist()


def _sum_up(
    columns: Sequence[Doubles], is_data: Mask, rows: Indices, starts: Indices, ends: Indices
) -> tuple[Mask, Mask]:
    """Which rows are the sum or mean of the data in their stretch, and which at least may be."""
    lead, misses = np.zeros((2, len(rows)), int)
    has_sum, has_group, is_exact, is_by_sum = np.zeros((4, len(rows)), bool)
    for column in columns:
        is_part, value = is_data & ~np.isnan(column), column[rows]
        parts = np.where(is_part, column, 0)
        running = (np.r_[0, np.cumsum(each)] for each in (is_part, parts, parts**2))
        count, total, squares = (sums[ends] - sums[starts] for sums in running)
        mean = total / np.maximum(count, 1)
        deviation = np.sqrt(np.abs(squares / np.maximum(count, 1) - mean**2))
        tolerance = np.maximum(_rounding(value), _LABELLED_TOLERANCE * np.abs(value))
        is_judged = (count > 0) & ~np.isnan(value)
        is_mean, is_sum = (np.abs(value - each) <= tolerance for each in (mean, total))
        is_clear_sum = is_judged & is_sum & ~is_mean
        # One column that adds up is enough beside others that do not, if it does so as a rule.
        is_large_sum = is_clear_sum & (total**2 > squares) & (np.abs(value) > 20 * tolerance)
        has_sum |= is_large_sum & (2 * is_large_sum.sum() >= len(rows))
        has_group |= is_judged
        misses += is_judged & ~is_mean & ~is_sum
        # In a column that hardly varies, any row may be at the mean.
        is_clear = is_clear_sum | (
            is_mean & (count >= _FEWEST_SUMMED) & (deviation > 4 * tolerance)
        )
        lead += is_clear
        is_by_sum |= is_clear_sum
        is_exact |= is_clear & (deviation > 20 * tolerance)
    # The middle setting of an experiment is a mean too, but not in every column. And among small
    # whole numbers, one match is no proof.
    is_match = (lead > misses) & (is_by_sum | (misses == 0))
    proven = (is_match & (is_exact | (lead > 1))) | has_sum
    return proven, proven | is_match | (has_group & (misses == 0))


def _sums(columns: Sequence[Doubles]) -> list[int]:
    """The rows that add up those above them, back to the start or to the last such row."""
    found, chance, start, reach = [], 1.0, 0, _NEARBY_ROWS
    while True:
        nearby = [column[start : start + reach] for column in columns]
        rows = _near_running_sums(nearby)[:_MOST_TRIED]
        chances = ((row, _chance_of_sum(nearby, row, slice(row))) for row in rows)
        row, own = next(((row, own) for row, own in chances if own < _CHANCE), (None, 1))
        is_at_end = start + reach >= len(columns[0])
        if row is not None and (is_at_end or row < reach // 2):
            found.append(start + row)
            chance, start, reach = chance * own, start + row + 1, _NEARBY_ROWS
        elif is_at_end:
            # Subtotals go on to the end of their table, unlike a match by chance.
            is_chain = start + _LAST_ROWS >= len(columns[0])
            return found if is_chain and chance < _CHANCE_OF_ALL else []
        else:
            reach *= 8


def _near_running_sums(columns: Sequence[Doubles]) -> list[int]:
    """The rows worth a closer look: half of their numbers are close to the sum so far."""
    lead, has_peak = np.zeros(len(columns[0]), np.intp), np.zeros(len(columns[0]), bool)
    for column in columns:
        values = np.nan_to_num(column)
        sizes = np.abs(values)
        before = np.cumsum(values) - values
        is_close = np.abs(values - before) <= _SUM_TOLERANCE * sizes
        lead += np.where(is_close, 1, -1) * (sizes > 0)
        # After a total a column falls back, while 0, 1, 2, 3 goes on rising.
        has_peak |= is_close & (sizes > 0) & (sizes >= np.append(sizes[1:], 0))
    rows = np.flatnonzero((lead >= 0) & has_peak)
    return rows[rows >= _FEWEST_SUMMED].tolist()


def _chance_of_sum(columns: Sequence[Doubles], row: int, others: slice) -> float:
    """How likely a row was to be the sum of the others by accident, or 1 if it is not.

    Of its numbers that are not their column's mean, half must be sums. The rest may be rates.
    """
    chance = 1.0
    lead = 0
    for value, parts in _beside(columns, row, others):
        are_whole = (parts == np.rint(parts)).all()
        tolerance = 0.5 if are_whole else _SUM_TOLERANCE * abs(value)
        if abs(value - parts.sum()) > tolerance:
            lead -= int(abs(value - parts.mean()) > _rounding(value))
        elif value:
            lead += 1
            own = min(1, 2 * tolerance / max(abs(value), np.ptp(parts)))
            is_largest = abs(value) > max(np.abs(parts).max(), np.abs(parts).sum() / 2)
            chance *= own / len(parts) ** 2 if is_largest else max(own, _CHANCE_OF_SMALL_SUM)
    return chance if lead >= 0 and chance < _CHANCE and not _is_repeated(columns, row) else 1


def _is_repeated(columns: Sequence[Doubles], row: int) -> bool:
    """Whether another row has the same numbers. Later rows near the end may be grand totals."""
    is_same = np.arange(len(columns[0])) < max(row, len(columns[0]) - _LAST_ROWS)
    is_same[row] = False
    for column in columns:
        if not math.isnan(column[row]):
            is_same &= column == column[row]
    return bool(is_same.any())


def _last_block(columns: Sequence[Doubles], sums: Collection[int]) -> list[int]:
    """The rows with numbers in a block at the end that sums up the rows above it."""
    length = len(columns[0])
    last = range(max(_FEWEST_SUMMED, length - _LAST_ROWS), length)
    rows = [row for row in last if not all(math.isnan(column[row]) for column in columns)]
    for i, first in enumerate(rows):
        data, later = slice(first), rows[i + 1 :]
        start = _CHANCE_OF_ALL if first in sums else _chance_of_summary(columns, first, data)
        if start == 1:
            continue
        chances = [start, *(_chance_of_summary(columns, row, data) for row in later)]
        # A row may be a statistic that is not tried, but then the other rows must be certain.
        if math.prod(chances) < (_CHANCE_OF_ALL if 1 in chances else _CHANCE_OF_LAST):
            return [first, *later]
    return []


def _chance_of_summary(columns: Sequence[Doubles], row: int, others: slice) -> float:
    """How likely a row was to be the others' sum or a statistic by accident, or 1 if it is none."""
    chance = min(_chance_of(statistic, columns, row, others) for statistic in _STATISTICS)
    if chance < 1 and _is_repeated(columns, row):
        return 1
    return min(chance, _chance_of_sum(columns, row, others))


def _chance_of(statistic: _Statistic, columns: Sequence[Doubles], row: int, others: slice) -> float:
    """How likely a row was to be that statistic of the others by accident, or 1 if it is not."""
    chance = 1.0
    for value, parts in _beside(columns, row, others):
        tolerance = float(_rounding(value))
        if abs(value - statistic(parts)) > tolerance:
            return 1
        share_alike = float(np.mean(np.abs(parts - value) <= tolerance))
        spread = float(np.std(parts))
        if spread > 2 * tolerance:
            chance *= max(share_alike, 2 * tolerance / spread)
    return chance


def _beside(columns: Sequence[Doubles], row: int, others: slice) -> Iterator[tuple[float, Doubles]]:
    """Each number of a row, with those that its column has in other rows, if they are enough.

    A number that just counts on from the rows above is no summary, though 3 is 0 + 1 + 2.
    """
    for column in columns:
        parts = column[others]
        parts = parts[~np.isnan(parts)]
        if len(parts) < _FEWEST_SUMMED or math.isnan(column[row]):
            continue
        if (
            not math.isclose(column[row] - parts[-1], parts[-1] - parts[-2])
            or parts[-1] == parts[-2]
        ):
            yield float(column[row]), parts


def _rounding(values: Doubles | float) -> Doubles:
    """A little over half of the last digit, so that 2.875 passes as 2.88."""
    sizes = np.abs(np.nan_to_num(values))
    least = 10.0 ** (np.floor(np.log10(np.where(sizes, sizes, 1))) - _MOST_DIGITS + 1)
    digits, last = np.rint(sizes / least), least
    for zeros in range(1, _MOST_DIGITS):
        # The zeros of 1200 are digits too, as far as any are compared.
        last = np.where(
            (digits % 10**zeros == 0) & (least * 10**zeros < 2), least * 10**zeros, last
        )
    return 0.501 * last
