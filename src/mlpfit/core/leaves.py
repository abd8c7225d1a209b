"""Which leaves a tree may have: any array in a part that stands still, and else only weights."""

from collections.abc import Callable

import jax

from mlpfit.base.errors import InputError
from mlpfit.base.types import PyTree
from mlpfit.core import module_state
from mlpfit.core.rule import UpdateRule


def map_leaves(
    convert: Callable[[PyTree, str, bool], PyTree], rule: UpdateRule, tree: PyTree, name: str
) -> PyTree:
    """The tree with `convert(leaf, its place, whether it is trained)`, once that is checked."""

    def of_part(part: PyTree, name: str, is_trained: bool) -> PyTree:
        def checked(path: tuple[object, ...], leaf: PyTree) -> PyTree:
            place, dtype = f"{name}{jax.tree_util.keystr(path)}", getattr(leaf, "dtype", None)
            if is_trained and getattr(dtype, "kind", None) in ("b", "i", "u"):
                raise InputError(
                    f"{place} has dtype {dtype}, but only floats can be trained. Cast it, or pass "
                    "it as context, or give each part that is to be trained its own objective."
                )
            return convert(leaf, place, is_trained)

        module_state.check_has_only_weights(part, name, is_trained=is_trained)
        return jax.tree.map_with_path(checked, part)

    still = rule.still_parts(tree)
    if not still:
        return of_part(tree, name, True)
    return {key: of_part(tree[key], f"{name}[{key!r}]", key not in still) for key in sorted(tree)}
