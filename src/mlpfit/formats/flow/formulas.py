"""Recognizing an activation or a norm that a graph spells out, as `x * sigmoid(x)` is swish.

Every exporter and every author has a spelling of their own. So a formula is known by what it
computes, in float64, on values of every size and both signs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from mlpfit.base.types import AnyArray, Doubles
from mlpfit.formats.flow.nodes import Activate, Node, Normalize, Step
from mlpfit.formats.flow.operations import as_typed
from mlpfit.net.activations import ACTIVATIONS, NORMS
from mlpfit.net.affine import Scaling

Function = Callable[[Doubles], Doubles]
_TOLERANCE = 2e-6
"""A graph's constants, such as the root of 2, have only float32's digits."""
_NEAR = 30
"""Within this of 0, no formula may overflow."""
_SIZES = np.concatenate([np.arange(1, 161) / 16, np.logspace(-6, 30, 73)])
_VALUES = np.concatenate([_SIZES, -_SIZES, [0]])
_MOST_PROBED = 2**16
"""Values in all. A wider row gets only the least number of rows."""


@np.errstate(all="ignore")
def recognize(start: Node, formula: Sequence[Node]) -> list[Step] | None:
    """The steps that compute the last of these nodes from `start`, if a net has them."""

    def function(x: Doubles, gain: float) -> Doubles:
        values: dict[Node, AnyArray] = {start: x / gain}
        for node in formula:
            assert callable(node.step)
            values[node] = np.asarray(node.step(*(values[s] for s in node.sources)), float)
        return values[formula[-1]]

    if formula[-1].width != start.width:
        return None
    probes = list(_probes(start.width))
    for gain in _inner_gains(start, formula):
        own = partial(function, gain=gain)
        results = [(x, own(x)) for x in probes]
        for step, scale in _guesses(own, start.width):
            if scale.is_finite and all(_agree(y, scale, step(x), x) for x, y in results):
                return [Scaling(scale=gain), step, scale]
    return None


def _inner_gains(start: Node, formula: Sequence[Node]) -> list[float]:
    """What the values may be multiplied by before the activation, as in `x * sigmoid(1.702 * x)`.

    The logarithm of a sigmoid is a softplus in a mirror.
    """
    first_steps = (node.step for node in formula if node.sources == (start,))
    gains = (step.scale for step in first_steps if isinstance(step, Scaling))
    return list(dict.fromkeys([1, -1, *(gain.item() for gain in gains if gain.size == 1)]))


def _probes(width: int) -> Iterator[Doubles]:
    """Rows of like values at several sizes, and then rows that hold each of `_VALUES`."""
    rng = np.random.default_rng(0)
    for size, offset in (1, 0), (1e-3, 0), (4, 3):
        yield (
            size * rng.standard_normal((int(np.clip(_MOST_PROBED // width, 1, 8)), width)) + offset
        )
    yield np.resize(_VALUES, (-(-len(_VALUES) // width), width))


def _guesses(function: Function, width: int) -> Iterator[tuple[Activate | Normalize, Scaling]]:
    """What the function would be, with its settings, if it were each of ours."""
    zero, one, minus_one = (function(np.full((1, width), float(x)))[0] for x in (0, 1, -1))
    for name in ACTIVATIONS.functions:
        with suppress(ValueError):
            is_leaky = name == "leaky_relu"
            spec = {"name": name, "alpha": as_typed(-minus_one[0] / one[0])} if is_leaky else name
            step = Activate(ACTIVATIONS.parse(spec, "activation"))
            gain = one[0] / step(np.ones((1, width)))[0, 0]
            # Its next step may well be a half, and that should leave exactly 1.
            is_round = abs(gain - gain.round(2)) <= _TOLERANCE * abs(gain)
            yield step, Scaling(scale=gain.round(2) if is_round else gain)
    for name in NORMS.functions:
        with suppress(ValueError):
            yield _norm_like(function, name, zero)


def _norm_like(function: Function, name: str, offset: Doubles) -> tuple[Normalize, Scaling]:
    """A norm gives its offset for zeros, and its gain for a row so large that epsilon is lost."""
    signs = np.resize([1.0, -1.0], (1, len(offset)))
    row = signs - signs.mean() if name == "layer" else signs
    row /= np.sqrt(np.mean(row**2))
    gain = ((function(1e12 * row) - offset) / row)[0]
    small = 1e-3
    i = np.argmax(abs(gain))
    shrunk = (function(small * row) - offset)[0, i] / (gain[i] * row[0, i])
    spec = {"name": name, "epsilon": as_typed(small**2 * (1 / shrunk**2 - 1))}
    return Normalize(NORMS.parse(spec, "norm")), Scaling(
        scale=gain.astype(np.float32), shift=offset
    )


def _agree(found: Doubles, scale: Scaling, unscaled: Doubles, x: Doubles) -> bool:
    wanted = scale(unscaled)
    is_close = abs(found - wanted) <= _TOLERANCE * (abs(scale.scale) + abs(wanted))
    # A plain spelling, such as log(1 + exp(x)), overflows where ours does not.
    is_far = abs(x).max(-1, keepdims=True) > _NEAR
    return bool((is_close | (is_far & ~np.isfinite(found))).all())
