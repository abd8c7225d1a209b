"""Finding one chain of layers, with its links, among the nodes that lead to a graph's output.

A graph may spell out an activation or a norm, as `x * sigmoid(x)` is swish. Every exporter and
every author has a spelling of their own. So such a formula is known by what it computes, in
float64, on values of every size and both signs.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray, Doubles
from mlpfit.formats.builder import Builder
from mlpfit.formats.flow import Node, Step, Symbolic, Value, as_typed
from mlpfit.net.activations import ACTIVATIONS, NORMS
from mlpfit.net.affine import Scaling
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net

_MAX_FORMULA = 48
"""The most nodes in one formula. A layer norm takes about a dozen."""
_MAX_STAGES = 10_000

_TOLERANCE = 2e-6
"""A graph's constants, such as the root of 2, have only float32's digits."""
_NEAR = 30
"""Within this of 0, no formula may overflow."""
_SIZES = np.concatenate([np.arange(1, 161) / 16, np.logspace(-6, 30, 73)])
_VALUES = np.concatenate([_SIZES, -_SIZES, [0]])
_MOST_PROBED = 2**16
"""The most values in one probe, unless a single row has more."""


def net_for(output: Value) -> Net:
    if not isinstance(output, Symbolic) or not output.node.depth:
        raise InputError("The model has no dense layer between its input and its output.")

    # Walk back to the input. A stage is a node on the chain, and the steps from the one before it.
    stages: list[tuple[Node, list[Step]]] = []
    links: dict[Node, Node] = {}  # From the node that a link starts at to the link.
    node = output.node
    while node.sources:
        if len(stages) == _MAX_STAGES:
            raise InputError(f"The model has more than {_MAX_STAGES:,} steps.")
        if node.step.kind == "link":
            links[node.sources[1]] = node
        is_formula = node.step.kind == "term"
        start, steps = _formula(node, links) if is_formula else (node.sources[0], [node.step])
        stages.append((node, steps))
        node = start
    stages.append((node, []))
    on_chain = {node for node, _ in stages}
    for start, link in links.items():
        if start not in on_chain:
            raise _branch(link)

    builder = Builder(node.width)
    forks: dict[Node, int] = {}
    for node, steps in reversed(stages):
        for kind, setting, _ in steps:
            match kind:
                case "product":
                    kernel, trainable = setting
                    builder.add(Dense(kernel.shape[1], trainable=trainable), kernel)
                case "zero_bias":
                    builder.use_bias()
                case "link":
                    builder.join(forks[node.sources[1]], node.place)
                case "drop":
                    builder.drop(setting, node.place)
                case "pick":
                    builder.pick(setting, node.place)
                case "activate":
                    builder.activate(setting, node.place)
                case "normalize":
                    builder.normalize(setting, node.place)
                case "clip":
                    low, high = setting
                    builder.clip(low, high, node.place)
                case "scale":
                    builder.scale(setting, node.place)
        if node in links:
            forks[node] = builder.fork()
    return builder.net()


def _branch(node: Node) -> InputError:
    return InputError(
        f"{node.place} joins two branches, but a net has none other than residual links, which "
        "add an earlier layer's values as they are."
    )


def _formula(end: Node, forked: Container[Node]) -> tuple[Node, list[Step]]:
    """Where the longest known formula that ends at this node starts, and its steps."""
    # A formula can start at any node that every way to `end` goes through.
    candidates: list[tuple[Node, list[Node]]] = []
    formula: list[Node] = []
    open_ends = {end}
    while len(formula) < _MAX_FORMULA:
        latest = max(open_ends, key=lambda node: node.number)
        if latest.step.function is None or (formula and latest in forked):
            break
        formula = [latest, *formula]
        open_ends = (open_ends - {latest}) | set(latest.sources)
        if len(open_ends) == 1:
            candidates.append((next(iter(open_ends)), formula))
    if not candidates:
        raise _branch(end)
    for start, formula in reversed(candidates):
        steps = _recognize(start, formula)
        if steps is not None:
            return start, steps
    raise InputError(f"{end.place} ends a formula that is no activation or norm of ours.")


@np.errstate(all="ignore")
def _recognize(start: Node, formula: Sequence[Node]) -> list[Step] | None:
    """The steps that compute the last of these nodes from `start`, if a net has them."""
    width = start.width
    if formula[-1].width != width:
        return None

    def compute(x: Doubles, gain: float) -> Doubles:
        values: dict[Node, AnyArray] = {start: x / gain}
        for node in formula:
            assert node.step.function
            operands = (values[source] for source in node.sources)
            values[node] = np.asarray(node.step.function(*operands), float)
        return values[formula[-1]]

    # Rows of like values at several sizes, and then rows that hold each of `_VALUES`.
    rng, shape = np.random.default_rng(0), (int(np.clip(_MOST_PROBED // width, 1, 8)), width)
    spreads = (1, 0), (1e-3, 0), (4, 3)
    probes = [size * rng.standard_normal(shape) + offset for size, offset in spreads]
    probes.append(np.resize(_VALUES, (-(-len(_VALUES) // width), width)))

    # The values may be multiplied before the activation, as in `x * sigmoid(1.702 * x)`. A gain of
    # -1 is always tried, as the logarithm of a sigmoid is a softplus in a mirror.
    first_steps = (node.step for node in formula if node.sources == (start,))
    gains = (step.setting.scale for step in first_steps if step.kind == "scale")
    for gain in dict.fromkeys([1, -1, *(gain.item() for gain in gains if gain.size == 1)]):
        function = partial(compute, gain=gain)
        results = [(x, function(x)) for x in probes]
        for step, scale in _guesses(function, width):
            assert step.function
            if scale.is_finite and all(_agree(y, scale, step.function(x), x) for x, y in results):
                return [Step("scale", Scaling(scale=gain)), step, Step("scale", scale)]
    return None


def _guesses(function: Callable[[Doubles], Doubles], width: int) -> Iterator[tuple[Step, Scaling]]:
    """Each activation and norm of ours, and a scaling after it, fitted to the function."""
    zero, one, minus_one = (function(np.full((1, width), float(x)))[0] for x in (0, 1, -1))
    for name in ACTIVATIONS.functions:
        with suppress(ValueError):
            is_leaky = name == "leaky_relu"
            given = {"name": name, "alpha": as_typed(-minus_one[0] / one[0])} if is_leaky else name
            spec = ACTIVATIONS.parse(given, "activation")
            ours = ACTIVATIONS.bind(spec)
            gain = one[0] / ours(np.ones((1, width)))[0, 0]
            # The step after the formula may undo a round gain, and that should leave exactly 1.
            is_round = abs(gain - gain.round(2)) <= _TOLERANCE * abs(gain)
            yield Step("activate", spec, ours), Scaling(scale=gain.round(2) if is_round else gain)

    # A norm gives its offset for zeros, and its gain for a row so large that epsilon is lost. How
    # much less it gives for a small row then tells its epsilon.
    for name in NORMS.functions:
        with suppress(ValueError):
            signs = np.resize([1.0, -1.0], (1, width))
            row = signs - signs.mean() if name == "layer" else signs
            row /= np.sqrt(np.mean(row**2))
            gain = ((function(1e12 * row) - zero) / row)[0]
            small, i = 1e-3, np.argmax(abs(gain))
            shrunk = (function(small * row) - zero)[0, i] / (gain[i] * row[0, i])
            epsilon = as_typed(small**2 * (1 / shrunk**2 - 1))
            spec = NORMS.parse({"name": name, "epsilon": epsilon}, "norm")
            scale = Scaling(scale=gain.astype(np.float32), shift=zero)
            yield Step("normalize", spec, NORMS.bind(spec)), scale


def _agree(found: Doubles, scale: Scaling, unscaled: Doubles, x: Doubles) -> bool:
    wanted = scale(unscaled)
    is_close = abs(found - wanted) <= _TOLERANCE * (abs(scale.scale) + abs(wanted))
    # A plain spelling, such as log(1 + exp(x)), overflows where ours does not.
    is_far = abs(x).max(-1, keepdims=True) > _NEAR
    return bool((is_close | (is_far & ~np.isfinite(found))).all())
