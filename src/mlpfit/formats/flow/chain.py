"""Finding one chain of layers, with its links, among the nodes that lead to an output."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from mlpfit.base.errors import InputError
from mlpfit.formats.builder import Builder
from mlpfit.formats.flow import nodes
from mlpfit.formats.flow.formulas import recognize
from mlpfit.formats.flow.nodes import Node, Step
from mlpfit.formats.flow.operations import Rows, Value
from mlpfit.net.affine import Scaling
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net

_MAX_FORMULA = 48
"""The nodes in one formula. A layer norm takes about a dozen."""
_MAX_STAGES = 10_000


class _Stage(NamedTuple):
    """A node on the chain, and the steps that give it from the one before."""

    node: Node
    steps: list[Step]


def net_for(output: Value) -> Net:
    if not isinstance(output, Rows) or not output.node.depth:
        raise InputError("The model has no dense layer between its input and its output.")
    stages, forked = _stages(output.node)
    builder = Builder(stages[0].node.width)
    forks: dict[Node, int] = {}
    for node, steps in stages:
        for step in steps:
            if isinstance(step, nodes.Link):
                builder.join(forks[node.sources[1]], node.place)
            else:
                _build(builder, step, node.place)
        if node in forked:
            forks[node] = builder.fork()
    return builder.net()


def _build(builder: Builder, step: Step, place: str) -> None:
    match step:
        case nodes.Product(kernel, trainable):
            builder.add(Dense(kernel.shape[1], trainable=trainable), kernel)
        case nodes.ZeroBias():
            builder.use_bias()
        case nodes.Activate(spec):
            builder.activate(spec, place)
        case nodes.Normalize(spec):
            builder.normalize(spec, place)
        case nodes.Clip(low, high):
            builder.clip(low, high, place)
        case nodes.Drop(rate):
            builder.drop(rate, place)
        case Scaling():
            builder.scale(step, place)


def _stages(node: Node) -> tuple[list[_Stage], Container[Node]]:
    """The chain from the input to this node, and the nodes on it that links start from."""
    stages: list[_Stage] = []
    links: dict[Node, Node] = {}
    while node.sources:
        if len(stages) == _MAX_STAGES:
            raise InputError(f"The model has more than {_MAX_STAGES:,} steps.")
        if isinstance(node.step, nodes.Link):
            links[node.sources[1]] = node
        is_formula = isinstance(node.step, nodes.Term)
        start, steps = _formula(node, links) if is_formula else (node.sources[0], [node.step])
        stages.append(_Stage(node, steps))
        node = start
    stages.append(_Stage(node, []))
    on_chain = {stage.node for stage in stages}
    for start, link in links.items():
        if start not in on_chain:
            raise _branch(link)
    return stages[::-1], links


def _formula(end: Node, forked: Container[Node]) -> tuple[Node, list[Step]]:
    """Where the longest known formula that ends here starts, and its steps."""
    candidates = list(_formulas_ending_at(end, forked))
    if not candidates:
        raise _branch(end)
    for start, formula in reversed(candidates):
        steps = recognize(start, formula)
        if steps is not None:
            return start, steps
    raise InputError(f"{end.place} ends a formula that is no activation or norm of ours.")


def _formulas_ending_at(end: Node, forked: Container[Node]) -> Iterator[tuple[Node, list[Node]]]:
    """Each node that every way to `end` goes through, and all that lies between, nearest first."""
    formula: list[Node] = []
    open_ends = {end}
    while len(formula) < _MAX_FORMULA:
        latest = max(open_ends, key=lambda node: node.number)
        if not callable(latest.step) or (formula and latest in forked):
            return
        formula.insert(0, latest)
        open_ends = (open_ends - {latest}) | set(latest.sources)
        if len(open_ends) == 1:
            yield next(iter(open_ends)), list(formula)


def _branch(node: Node) -> InputError:
    return InputError(
        f"{node.place} joins two branches, but a net has none other than residual links, which "
        "add an earlier layer's values as they are."
    )
