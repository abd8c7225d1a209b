"""Measuring nets on data without training them."""

from collections.abc import Sequence
from typing import Any

from mlpfit.data.batching import Plan
from mlpfit.data.datasets import Dataset
from mlpfit.data.feeds import Feed, Resident
from mlpfit.engine.engine import Engine
from mlpfit.engine.tally import Tally

_CPU_ROWS, _DEVICE_ROWS = 256, 4096


class Scorer:
    """Scores each of an engine's members on its own rows of the same fields, leaving none out."""

    def __init__(
        self, engine: Engine, data: Sequence[Dataset], batch_size: int, resident: Resident | None
    ) -> None:
        placement, self._engine = engine.placement, engine
        if engine.is_padded:  # The figures do not depend on the batches, so take what is fast.
            is_wide = placement.accelerated and not engine.stacked
            batch_size = _DEVICE_ROWS if is_wide else _CPU_ROWS
        self._plans = [
            Plan(rows, batch_size, padded=engine.is_padded, devices=len(placement.devices))
            for rows in data
        ]
        self._capacity = engine.capacity(self._plans, epochs=1)
        self._feed = Feed(data[0].fields, placement, resident, stacked=engine.stacked)

    def __call__(self, context: Any) -> list[dict[str, float]]:
        engine = self._engine
        tallies = [Tally(engine.learner._objective) for _ in self._plans]
        chunks = [plan.chunks(1, self._capacity) for plan in self._plans]
        for load, result in self._feed.overlap(chunks, lambda load: engine.score(load, context)):
            fetched = engine.fetch(result)
            for member, tally in enumerate(tallies):
                tally.add(fetched, member, load.rows[member])
        return [
            {k: float(v[0]) for k, v in tally.take(1, tally.steps).items()} for tally in tallies
        ]
