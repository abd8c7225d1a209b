"""The data of a sweep's members: read, scaled and divided once for all who share it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, TypeVar

from mlpfit.base.types import PyTree
from mlpfit.net.affine import Scaling
from mlpfit.net.net import Net
from mlpfit.training import scaling, trees
from mlpfit.training.feed.class_weights import ClassWeights, weigh_classes
from mlpfit.training.feed.datasets import Dataset, join
from mlpfit.training.feed.fields import Fields
from mlpfit.training.feed.schema import Given, Schema
from mlpfit.training.feed.splits import Split
from mlpfit.training.feed.validation import Division, Validation
from mlpfit.training.scaling import Scalers
from mlpfit.training.sweep.grid import GivenData, Start

Key = TypeVar("Key")


class Entry(NamedTuple):
    """One member, as it enters the sweep."""

    start: Start
    fold: int
    nets: PyTree
    """The start's, with any scaling that this fold's rows give."""
    data: Division
    length: int
    """The rows of its whole data set."""


class _Source(NamedTuple):
    """A data set as it is read under one scaling."""

    data_set: int
    scaling: Scaling | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Reader:
    """The options of `fit_many` that decide what each member trains and validates on."""

    schema: Schema
    data: dict[str, GivenData]
    """Each data set, under what messages put before the names of its fields."""
    validation: Validation
    class_weight: ClassWeights | None
    scale: Scalers | None
    joins: bool
    """Whether all members' rows must be of the same fields, so that one gather serves them."""

    def entries(self, starts: Sequence[Start]) -> list[Entry]:
        """One for each start and fold."""
        prefixes = list(self.data)
        given = [
            self.schema.name_fields(x, y, action=action, sample_weight=weight)
            for x, y, action, weight in self.data.values()
        ]

        @cache
        def read(source: _Source) -> Dataset:
            schema = self._schema_with(source.scaling)
            return schema.dataset(given[source.data_set], prefixes[source.data_set])

        unscaled = [read(_Source(i, self.schema.encoding.scaling)) for i in range(len(given))]
        splits = [self.validation.splits_of(len(data.rows)) for data in unscaled]
        members = [(start, fold) for start in starts for fold in range(len(splits[start.data_set]))]
        if self.scale is None:
            nets = [start.nets for start, _ in members]
        else:
            nets = self._scaled(self.scale, members, given, unscaled, splits)
        sources = [
            _Source(start.data_set, trees.encoding_of_tree(own).scaling)
            for (start, _), own in zip(members, nets, strict=True)
        ]
        data = self._joined({source: read(source) for source in sources})
        held_out = self._validation_data([source.scaling for source in sources])
        weighted = self._weighted(data)

        @cache
        def division(source: _Source, fold: int) -> Division:
            return self.validation.division(
                self.schema,
                data[source],
                splits[source.data_set][fold],
                weighted=weighted[source],
                given=held_out.get(source.scaling),
            )

        return [
            Entry(start, fold, own, division(source, fold), len(data[source].rows))
            for (start, fold), own, source in zip(members, nets, sources, strict=True)
        ]

    def _scaled(
        self,
        scale: Scalers,
        members: Sequence[tuple[Start, int]],
        given: Sequence[Given],
        data: Sequence[Dataset],
        splits: Sequence[Sequence[Split]],
    ) -> list[Net]:
        """Each member's net, scaled by its own training rows, as in its lone fit."""
        self.schema.objective.check_option("scale")
        fields = [weigh_classes(self.schema, own.fields, self.class_weight) for own in data]

        @cache
        def measured(data_set: int, fold: int) -> tuple[scaling.Measurement, Dataset]:
            training = Dataset(fields[data_set], splits[data_set][fold].training)
            x = given[data_set]["x"]
            return scaling.Measurement.of(scale, x, training, self.schema.placement), training

        def scaled(start: Start, fold: int) -> Net:
            asked, training = measured(start.data_set, fold)
            return scaling.scaled(start.nets, asked, None, training, updates=0)

        return [scaled(start, fold) for start, fold in members]

    def _validation_data(self, scalings: Sequence[Scaling | None]) -> dict[Scaling | None, Dataset]:
        if self.validation.data is None:
            return {}
        read = self.validation.read_data
        return self._joined({own: read(self._schema_with(own)) for own in dict.fromkeys(scalings)})

    def _weighted(self, data: dict[_Source, Dataset]) -> dict[_Source, Fields]:
        """Data sets that have been given the same fields must get the same weighted ones too."""
        different = {id(own.fields): own.fields for own in data.values()}
        weighted = {
            key: weigh_classes(self.schema, fields, self.class_weight)
            for key, fields in different.items()
        }
        return {source: weighted[id(own.fields)] for source, own in data.items()}

    def _joined(self, data: dict[Key, Dataset]) -> dict[Key, Dataset]:
        return dict(zip(data, join(list(data.values())), strict=True)) if self.joins else data

    def _schema_with(self, input_scaling: Scaling | None) -> Schema:
        if input_scaling == self.schema.encoding.scaling:
            return self.schema
        return self.schema.with_encoding(replace(self.schema.encoding, scaling=input_scaling))
