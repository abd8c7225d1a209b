"""The parts of a tree, which are its top keys: their own objectives, and their targets."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, PyTree
from mlpfit.core.objectives import (
    Assessment,
    Batch,
    Objective,
    OwnObjective,
    RowCount,
    StepStats,
)


def target_of(part: str) -> str:
    return f"{part}_target"


def figure_of(part: str | None, figure: str) -> str:
    """What a part's figure is reported as, such as "critics/loss". None is the whole tree."""
    return figure if part is None else f"{part}/{figure}"


def with_targets(tree: PyTree, followed: Collection[str]) -> PyTree:
    """The tree with a copy of each followed part, unless it has that target already."""
    if not followed:
        return tree
    check_names("targets", followed, names_in(tree, "targets"))
    return {target_of(part): tree[part] for part in followed} | tree


def check_can_follow(part: str, tree: dict[str, PyTree]) -> None:
    """For a target that came with the tree."""
    shapes = [jax.tree.map(jnp.shape, tree[name]) for name in (part, target_of(part))]
    if jax.tree.flatten(shapes[0]) != jax.tree.flatten(shapes[1]):
        raise InputError(
            f"The tree has a part {quote(target_of(part))} already, which cannot be the target of "
            f"{quote(part)}, as their layers or shapes differ. Leave it out, to get a copy."
        )


def names_in(tree: PyTree, option: str) -> list[str]:
    """The parts, for an option that names some."""
    if type(tree) is not dict:
        raise InputError(
            f"{option} names parts of the tree, so that must be a plain dict such as "
            f"{{'actor': ..., 'critic': ...}}, but it is {quote(tree)}."
        )
    return sorted(tree)


def check_names(
    option: str, given: Iterable[str], known: Sequence[str], what: str = "part of the tree"
) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name[:100], list(map(str, known)), n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise InputError(
                f"{option} has the key {quote(name)}, which is no {what}.{hint} "
                f"Accepted: {', '.join(map(quote, known))}."
            )


def key_for(key: PRNGKeyArray, turn: int) -> PRNGKeyArray:
    """The key of the objective that comes in this place."""
    return jax.random.fold_in(key, turn)


def joint_stats(each: Mapping[str, StepStats]) -> StepStats:
    """Every part's loss under its own name, their sum, and the metrics of all."""
    tallies = {figure_of(part, "loss"): stats.tallies["loss"] for part, stats in each.items()}
    losses = list(tallies.values())
    by_row: dict[str, AnyArray] = {}
    owners = dict.fromkeys(tallies, "the loss of a part")
    for part, stats in each.items():
        for name, tally in stats.tallies.items():
            if name == "loss":
                continue
            if name in owners:
                raise InputError(
                    f"The objective of {quote(part)} has a metric {quote(name)}, but that is the "
                    f"name of {owners[name]}. Rename one."
                )
            tallies[name], owners[name] = tally, f"a metric of {quote(part)}"
        by_row |= stats.by_row or {}
    return StepStats(tallies | {"loss": sum(losses[1:], losses[0])}, None, by_row)


@dataclass(frozen=True)
class ByPart(OwnObjective):
    """One objective for each of some parts, in the order that they are updated."""

    each: tuple[tuple[str, Objective], ...]

    @property
    def by_part(self) -> dict[str, Objective]:
        return dict(self.each)

    def __call__(
        self,
        models: PyTree,
        batch: Batch,
        context: PyTree,
        key: PRNGKeyArray,
        rows: RowCount,
        deviation: Array | None = None,
    ) -> Assessment:
        """All of them on the same models, as for validation. An update takes them one by one."""
        stats = joint_stats(
            {
                part: objective(models, batch, context, key_for(key, turn), rows)[1]
                for turn, (part, objective) in enumerate(self.each)
            }
        )
        return jnp.asarray(stats.tallies["loss"]), stats

    def options(self) -> dict[str, object]:
        return {"objective": {part: own.options()["objective"] for part, own in self.each}}
