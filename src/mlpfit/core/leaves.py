"""Which leaves a tree may have: any array in a part that stands still, and else only weights.

A Flax module may have other state, such as a batch norm's running statistics. An objective has no
way to hand that back, so it would go stale or be trained by gradient.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import jax

from mlpfit.base.errors import InputError
from mlpfit.base.types import PyTree

_ADVICE = (
    "An objective cannot update such state. Use a layer norm and dropout that is given the key, or "
    "pass a frozen module in evaluation mode as context."
)


def map_leaves(
    convert: Callable[[PyTree, str, bool], PyTree], tree: PyTree, name: str, still: Collection[str]
) -> PyTree:
    """The tree with `convert(leaf, its place, whether it is trained)`, once that is checked.

    `still` are the parts that no update moves.
    """

    def of_part(part: PyTree, name: str, is_trained: bool) -> PyTree:
        def checked(path: tuple[object, ...], leaf: PyTree) -> PyTree:
            place, dtype = f"{name}{jax.tree_util.keystr(path)}", getattr(leaf, "dtype", None)
            if is_trained and getattr(dtype, "kind", None) in ("b", "i", "u"):
                raise InputError(
                    f"{place} has dtype {dtype}, but only floats can be trained. Cast it, or pass "
                    "it as context, or give each part that is to be trained its own objective."
                )
            return convert(leaf, place, is_trained)

        _check_has_only_weights(part, name, is_trained=is_trained)
        return jax.tree.map_with_path(checked, part)

    if not still:
        return of_part(tree, name, True)
    return {key: of_part(tree[key], f"{name}[{key!r}]", key not in still) for key in sorted(tree)}


@contextmanager
def unchanged(culprit: str, **trees: PyTree) -> Iterator[None]:
    """A block that must not assign to the NNX variables in these trees, as that would be lost."""
    before = [
        (name, path, leaf, jax.tree.leaves(leaf))
        for name, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_variable)
        if _is_variable(leaf)
    ]
    yield
    for name, path, variable, values in before:
        if list(map(id, jax.tree.leaves(variable))) != list(map(id, values)):
            raise InputError(
                f"{culprit} changes {name}{jax.tree_util.keystr(path)}, but the change would be "
                f"lost. {_ADVICE}"
            )


def _check_has_only_weights(tree: PyTree, name: str, *, is_trained: bool) -> None:
    """An NNX module that is not trained may have any variables, as `unchanged` watches those."""
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_variable):
        place = f"{name}{jax.tree_util.keystr(path)}"
        if _is_variable(leaf):
            if is_trained and not isinstance(leaf, sys.modules["flax.nnx"].Param):
                raise InputError(
                    f"{place} is a {type(leaf).__name__} and not a Param, but would be trained as "
                    f"a weight. {_ADVICE}"
                )
        elif "batch_stats" in (jax.tree_util.keystr((key,), simple=True) for key in path):
            raise InputError(f"{place} is a running statistic. {_ADVICE}")


def _is_variable(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # It is slow to import, and whoever has a variable has.
    return nnx is not None and isinstance(node, nnx.Variable)
