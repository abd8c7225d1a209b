"""Measuring nets on data without training them."""

from collections.abc import Sequence
from functools import partial

from mlpfit.base.types import PyTree
from mlpfit.data.batching import Batching
from mlpfit.data.datasets import Dataset
from mlpfit.data.feeds import Feed, Resident
from mlpfit.engine.engine import Engine
from mlpfit.engine.tally import Tally

_CPU_ROWS, _DEVICE_ROWS = 256, 4096


class Scorer:
    """A way to score each of an engine's members on its own rows of the same fields, every one."""

    def __init__(
        self, engine: Engine, data: Sequence[Dataset], batch_size: int, resident: Resident | None
    ) -> None:
        placement, padded = engine.placement, engine.objective.allows_padding
        if padded:  # The figures do not depend on the batches, so take what is fast.
            is_wide = placement.accelerated and not engine.stacked
            batch_size = _DEVICE_ROWS if is_wide else _CPU_ROWS
        self._engine = engine
        self._batchings = [
            Batching(rows, batch_size, padded=padded, devices=len(placement.devices))
            for rows in data
        ]
        self._capacity = engine.capacity(self._batchings, epochs=1)
        self._feed = Feed(data[0].fields, placement, resident, stacked=engine.stacked)

    def score(self, context: PyTree) -> list[dict[str, float]]:
        """The figures of each member, as it is now."""
        engine = self._engine
        tallies = [Tally(engine.objective) for _ in self._batchings]
        indexes = [batching.chunks(1, self._capacity) for batching in self._batchings]
        for chunk, result in self._feed.overlap(indexes, partial(engine.score, context=context)):
            fetched = engine.fetch(result)
            for member, tally in enumerate(tallies):
                tally.add(fetched, member, chunk.rows[member])
        epochs = [tally.take(1, tally.steps) for tally in tallies]
        return [{key: float(values[0]) for key, values in epoch.items()} for epoch in epochs]
