"""Measuring nets on data without training them."""

from collections.abc import Sequence
from typing import NamedTuple

from mlpfit.base.types import Doubles, Indices, PyTree
from mlpfit.core.packing import Packed
from mlpfit.training.engine import Engine
from mlpfit.training.feed.batching import Batching
from mlpfit.training.feed.datasets import Dataset
from mlpfit.training.feed.feeds import Feed
from mlpfit.training.feed.resident import Resident
from mlpfit.training.feed.timetable import Timetable
from mlpfit.training.programs import PackedState
from mlpfit.training.tally import Tally

_CPU_ROWS, _DEVICE_ROWS = 256, 4096


class Scoring(NamedTuple):
    """One chunk's tallies, which may still be being computed."""

    tallies: Packed
    rows: Indices
    steps: int


class Scorer:
    """A way to score each of an engine's members on its own rows of the same fields, every one."""

    def __init__(
        self, engine: Engine, data: Sequence[Dataset], batch_size: int, resident: Resident | None
    ) -> None:
        placement, padded = engine.placement, engine.objective.allows_padding
        if padded:  # The figures do not depend on the batches, so take what is fast.
            is_wide = placement.accelerated and not engine.stacked
            batch_size = _DEVICE_ROWS if is_wide else _CPU_ROWS
        devices = len(placement.devices)
        self._engine = engine
        self._timetable = Timetable(
            [Batching(rows, batch_size, padded=padded, devices=devices) for rows in data]
        )
        self._capacities = engine.capacities(self._timetable, epochs=1)
        self._feed = Feed(self._timetable, placement, resident, stacked=engine.stacked)

    def start(self, state: PackedState, context: PyTree) -> list[Scoring]:
        """Set the device to work on a state, which may itself not be ready yet."""
        return [
            Scoring(self._engine.score(state, chunk, context), chunk.rows, chunk.steps)
            for chunk in self._feed.chunks(self._timetable.spans(1, self._capacities))
        ]

    def finish(self, started: Sequence[Scoring]) -> dict[str, Doubles]:
        """Wait for the figures. Each has one value a member."""
        tally = Tally(self._engine.objective)
        for tallies, rows, steps in started:
            tally.add(self._engine.fetch(tallies), rows, steps)
        return {key: values[:, 0] for key, values in tally.take(1, tally.steps).items()}
