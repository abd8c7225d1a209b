"""Finding where training turned NaN or infinite: in which step, and in which part of a tree."""

from collections.abc import Callable

import jax
import numpy as np

from mlpfit.base.errors import DivergedError, quote
from mlpfit.base.types import Indices, Mask, PyTree
from mlpfit.core import parts
from mlpfit.core.packing import is_key
from mlpfit.training.engine import Engine
from mlpfit.training.programs import ChunkResult


def diverged(engine: Engine, what_happened: str) -> DivergedError:
    """The error for a lone member, once it has gone back to its last finite state."""
    advice = "The trainer keeps its last finite state. Try a lower lr, clip_norm, or scaled data."
    if engine.read_step() == 0:
        advice = (
            "No update had been made yet, so look for the cause in the size of the data, or in the "
            "loss or its gradient: 0 times -inf, say, or the logarithm or square root of 0."
        )
    return DivergedError(f"{what_happened}. {advice}")


def finite_steps(
    engine: Engine, replay: Callable[[Indices], ChunkResult], steps: Indices, was_finite: Mask
) -> Indices:
    """How many of its `steps` each member can take before it diverges, found by bisection."""
    good, bad = np.where(was_finite, steps, 0), steps
    while (bad - good > 1).any():
        middle = (good + bad) // 2
        _, is_finite = engine.fetch(replay(middle).measured)
        good = np.where(is_finite, middle, good)
        bad = np.where(is_finite, bad, middle)
    return good


def blamed_parts(engine: Engine, failed: ChunkResult, member: int = 0) -> str:
    """Words that name the parts which went wrong in a result's last step, if it has parts."""
    rule = engine.rule
    tree, (opt_state, *_), (stats, _) = map(engine.fetch, (*failed.state, failed.measured))
    if type(tree) is not dict:
        return ""
    trained = rule.trained_parts(tree)

    def is_sound(part: str) -> bool:
        # An optimizer's scalars may start at infinity. Here they have an axis of members.
        moments = [a for a in jax.tree.leaves(opt_state[part] if trained else ()) if a.ndim > 1]
        loss = stats.tallies.get(parts.figure_of(part, "loss")) if rule.objective.by_part else None
        return _is_finite((tree[part], moments, loss), member)

    blamed = [
        part for part in trained or tree if part not in rule.target_names and not is_sound(part)
    ]
    if rule.objective.by_part:
        blamed = blamed[:1]  # Those after it have only caught it from that one.
    if not blamed:
        return ""
    return f", in the part{'s' if len(blamed) > 1 else ''} {', '.join(map(quote, blamed))}"


def _is_finite(tree: PyTree, member: int) -> bool:
    arrays = (array for array in jax.tree.leaves(tree) if not is_key(array))
    return all(np.isfinite(array[member]).all() for array in arrays)
