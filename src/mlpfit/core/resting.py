"""The latest figures of a part that sits some updates out, which it reports in the meantime.

They lie beside the optimizers' states. Those are made before any objective has named its metrics,
so there is room for a fixed number, and a checksum tells which names they are for. They are kept as
bits, since a metric may be NaN without anything having diverged.
"""

import zlib
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, UInt32

from mlpfit.base.types import PyTree
from mlpfit.core.objectives import StepStats

Moved = TypeVar("Moved")
Latest = UInt32[Array, " room"]
_ROOM = 32
_ENDING = "/latest"


def latest_of(part: str) -> str:
    """The key of a part's figures among the optimizers' states."""
    return f"{part}{_ENDING}"


def none_yet() -> Latest:
    """Zeros match no figures, as every checksum is odd."""
    return jnp.zeros(1 + _ROOM, jnp.uint32)


def apart(opt_state: PyTree, parts: list[str]) -> tuple[PyTree, dict[str, Latest]]:
    """The optimizers' own states, and the latest figures of any of these parts."""
    latest = {key: opt_state[key] for key in map(latest_of, parts) if key in opt_state}
    if not latest:
        return opt_state, {}
    return {key: own for key, own in opt_state.items() if key not in latest}, latest


def turn_or_rest(
    is_due: Bool[Array, ""],
    latest: Latest,
    turn: Callable[[], tuple[Moved, StepStats]],
    unmoved: Callable[[Moved], Moved],
) -> tuple[Moved, StepStats, Latest]:
    """What `turn` gives if it is due, or has no figures yet. Otherwise `unmoved` and the latest.

    `unmoved` is given the shapes of what a turn moves.
    A metric with a value for each row is of this batch alone, so it is computed all the same.
    """
    turn = jax.jit(turn, inline=True)  # So that it is traced once.
    shapes, found = jax.eval_shape(turn)
    scalars = found.tallies.keys() - (found.by_row or {}).keys()
    names = ["loss", *sorted(scalars - {"loss"})][:_ROOM]
    checksum = jnp.uint32(zlib.crc32(ascii(names).encode()) | 1)

    def take_turn() -> tuple[Moved, StepStats, Latest]:
        moved, stats = turn()
        figures = jnp.stack([stats.tallies[name] for name in names]).view(jnp.uint32)
        return moved, stats, jnp.concatenate([checksum[None], figures, latest[1 + len(names) :]])

    def rest() -> tuple[Moved, StepStats, Latest]:
        kept = dict(zip(names, latest[1 : 1 + len(names)].view(jnp.float32), strict=True))
        stats = found if len(kept) == len(found.tallies) else turn()[1]  # XLA drops the rest.
        return unmoved(shapes), stats._replace(tallies=stats.tallies | kept), latest

    return jax.lax.cond(is_due | (latest[0] != checksum), take_turn, rest)
