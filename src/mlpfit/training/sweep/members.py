"""Setting up the members of a sweep. None is given its weights until its turn has come."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from mlpfit.base.types import PyTree
from mlpfit.core.rule import UpdateRule
from mlpfit.core.update import searches_line
from mlpfit.net.affine import Scaling
from mlpfit.net.names import Encoding
from mlpfit.net.net import Net
from mlpfit.training import scaling
from mlpfit.training.feed.shuffling import streams_of
from mlpfit.training.feed.source import DataSource
from mlpfit.training.member import Member
from mlpfit.training.nets import without_weights
from mlpfit.training.scaling import Change, Measurement
from mlpfit.training.sweep.grid import GridPoint, Starts

Members = dict[Member, dict[str, Any]]
"""Each with the fields of its `Trial` that are known beforehand."""


def members_of(
    points: Sequence[GridPoint],
    starts: Starts,
    sources: Sequence[DataSource],
    names: Encoding | None,
) -> Members:
    """One for each setting, seed and fold. `names` are any that the data has given the nets."""
    schema, options = sources[0].schema, sources[0].options
    takes_all = searches_line(points[0].rule, schema.models)
    naming = [partial(_named, names)] if names else []
    is_scaled = options.scale is not None or options.scale_targets is not None
    scalings, streams = _Scalings(), list(map(streams_of, starts.seeds))
    shapes: dict[Hashable, PyTree] = {}
    members: Members = {}
    for setting, point in enumerate(points):
        own_options = replace(options, **point.options) if point.options else options
        rule: UpdateRule | None = None
        for i, seed in enumerate(starts.seeds):
            start = setting * len(starts.seeds) + i
            source, (origin, draw) = sources[start % len(sources)], starts.of(start, point.hidden)
            for fold in range(len(source.splits)):
                # Nets that are drawn alike look alike, unless their weights decide their scaling.
                kind: Hashable = origin if starts.nets else point.hidden
                changes: list[Change] = [*naming]
                if is_scaled:
                    kind = origin, source, fold
                    changes += scalings.changes(kind, partial(_made, draw, naming), source, fold)
                make = partial(_made, draw, [*changes, point.with_dropout])
                if (kind, point.dropout) not in shapes:
                    shapes[kind, point.dropout] = without_weights(make())
                nets = shapes[kind, point.dropout]
                rule = rule or point.rule_for(nets)
                member = Member.of(
                    rule, nets, streams[i], source, own_options, searches_line=takes_all, fold=fold
                )
                member.number, member.draw = len(members), make
                members[member] = {
                    "setting": setting,
                    "lr": rule.lr_as_given,
                    "seed": seed,
                    "fold": None if options.folds is None else fold,
                    "varied": point.varied,
                }
    return members


class _Scalings:
    """What `scale` and `scale_targets` do to nets. Each fold is measured once."""

    def __init__(self) -> None:
        self._of_inputs: dict[tuple[DataSource, int], Measurement] = {}
        self._of_targets: dict[tuple[DataSource, int], Scaling] = {}
        self._changes: dict[Hashable, list[Change]] = {}

    def changes(
        self, kind: Hashable, draw: Callable[[], Net], source: DataSource, fold: int
    ) -> list[Change]:
        if kind in self._changes:
            return self._changes[kind]
        scaling.check_has_loss(source)
        net, options, rows, changes = draw(), source.options, (source, fold), []
        if options.scale is not None:
            if rows not in self._of_inputs:
                self._of_inputs[rows] = Measurement.of(options.scale, *rows)
            changes.append(scaling.for_inputs(net, self._of_inputs[rows], *rows))
        if options.scale_targets is not None:
            if rows not in self._of_targets:
                self._of_targets[rows] = scaling.measure_targets(options.scale_targets, net, *rows)
            changes.append(scaling.for_targets(net, self._of_targets[rows], *rows))
        return self._changes.setdefault(kind, changes)


def _made(draw: Callable[[], PyTree], changes: Sequence[Change]) -> PyTree:
    return reduce(lambda nets, change: change(nets), changes, draw())


def _named(names: Encoding, net: Net) -> Net:
    return net._replace(encoding=names.with_numbers_of(net._encoding))
