"""What a net's outputs mean. Losses, metrics, `predict_proba` and exports all read it here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.checks import proportion
from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray
from mlpfit.net import graph
from mlpfit.net.activations import activate_in_numpy
from mlpfit.net.dense import Dense
from mlpfit.net.names import Classes, Targets, firm

Link = Literal["sigmoid", "softmax"]
"""What turns logits into probabilities: each by itself, or the classes of a target together."""
_LINK_OF_ACTIVATION: dict[str | None, Link] = {
    "sigmoid": "sigmoid",
    "softmax": "softmax",
    "log_softmax": "softmax",
}


@dataclass(frozen=True)
class Head:
    """The meaning of a net's outputs: plain numbers, or the logits or probabilities of classes.

    A table's classes, and then the last activation, decide it. Only where neither says anything
    may a loss read linear outputs as logits.
    """

    outputs: int
    activation: str | None
    """What the net applies last: see `graph.last_activation`."""
    link: Link | None
    """What makes probabilities of the logits. It is None for plain numbers."""
    classes: Classes
    """The labels of each target, whose outputs stand side by side.

    Where one output serves two classes, it is the second's.
    """
    is_exclusive: bool
    """Whether a row is known to have exactly one class of each target, as a table's does."""
    is_for_cross_entropy: bool = False
    """Whether a cross-entropy loss reads the outputs: see `read_with`."""
    positives: tuple[int, ...] = ()
    """For each target, the place of the class that a threshold is about."""

    @classmethod
    def of(cls, layers: Sequence[Dense], names: Targets | None = None) -> "Head":
        """The head of these layers, whose outputs may have `names`."""
        outputs, activation = layers[-1].units, graph.last_activation(layers)
        link = _LINK_OF_ACTIVATION.get(activation)
        names = firm(names)
        classes = names.classes if names else ()
        is_exclusive = bool(classes)
        if link is None and not classes:
            return cls(outputs, activation, link=None, classes=(), is_exclusive=False)
        positives = names.positives if names and classes else (1,)
        labels = names.names if names and names.names else tuple(range(outputs))
        link = "sigmoid" if outputs == 1 else link or "softmax"
        classes = classes or ((0, 1) if outputs == 1 else labels,)
        return cls(outputs, activation, link, classes, is_exclusive, positives=positives)

    def read_with(self, link: Link | None) -> "Head":
        """This head as a loss with that link reads it."""
        if link is None:
            return self
        if self.link is not None or self.activation != "linear":
            link = self.link
        elif self.outputs == 1:
            link = "sigmoid"
        return replace(self, link=link, is_for_cross_entropy=True)

    @property
    def is_judged_by_probabilities(self) -> bool:
        """Whether every named loss and metric compares the targets with `probabilities`."""
        return self.is_exclusive or self.is_for_cross_entropy

    @property
    def is_multilabel(self) -> bool:
        """Whether each of several outputs is a yes or no of its own."""
        return self.link == "sigmoid" and self.outputs > 1 and not self.is_exclusive

    def of_one_output(self) -> "Head":
        """The head of a single output that has been picked from these. A softmax needs them all."""
        link: Link | None = "sigmoid" if self.activation == "sigmoid" else None
        return Head(1, self.activation, link, classes=(), is_exclusive=False)

    @property
    def logits_precede_activation(self) -> bool:
        """Whether the logits go into the last activation. If not, they are the outputs."""
        return self.link is not None and _LINK_OF_ACTIVATION.get(self.activation) == self.link

    @property
    def conversion(self) -> Link | Literal["share"] | None:
        """What is left to do to the outputs to make them probabilities.

        To "share" is to divide each by the sum over its target's classes.
        """
        if self.activation != self.link:
            return self.link
        sums_to_one = self.link == "softmax" and len(self.classes) == 1
        if self.is_exclusive and self.outputs > 1 and not sums_to_one:
            return "share"
        return None

    @property
    def shares_sigmoids(self) -> bool:
        """Whether each class has a sigmoid of its own, which is not yet its probability."""
        return self.link == "sigmoid" and self.conversion == "share"

    def by_target(self, values: AnyArray) -> list[AnyArray]:
        """Cut `(..., outputs)` into the classes of each target."""
        if len(self.classes) <= 1:
            return [values]
        return split_columns(values, [len(labels) for labels in self.classes])

    def probabilities(
        self, values: AnyArray, activate: Callable[[str, AnyArray], AnyArray] = activate_in_numpy
    ) -> AnyArray:
        """A probability for each output. Outputs that are plain numbers are taken as they are."""
        conversion = self.conversion
        if conversion is None:
            return values
        if conversion == "share":
            parts = [part / part.sum(-1, keepdims=True) for part in self.by_target(values)]
        else:
            parts = [activate(conversion, part) for part in self.by_target(values)]
        return parts[0] if len(parts) == 1 else values.__array_namespace__().concat(parts, axis=-1)

    def class_probabilities(self, values: AnyArray) -> AnyArray:
        """A probability for each of `classes`, in NumPy."""
        return self.of_every_class(self.probabilities(values))

    def of_every_class(self, chances: AnyArray) -> AnyArray:
        """Probabilities or labels, with the first class added beside a lone output's."""
        if self.outputs > 1:
            return chances
        return chances.__array_namespace__().concat([1 - chances, chances], axis=-1)

    def share_explained(self, values: AnyArray, y: AnyArray) -> float:
        """1 if the outputs meet their targets, and 0 or less if the targets' mean does as well."""
        y = np.asarray(y, float)
        error = np.square(self.probabilities(values) - y).sum()
        spread = np.square(y - y.mean(0)).sum()
        return 1 - error / spread if spread else 0.0

    def labels(self, chances: AnyArray, threshold: float | None = None) -> NDArray[np.generic]:
        """The labels for class probabilities: `(...)`, or `(..., targets)` for several targets.

        A multi-label head gives a 0 or 1 for each output.
        """
        if self.is_multilabel and threshold is None:
            return (chances > 0.5).astype(int)
        if self.is_multilabel:
            return (chances >= proportion(threshold, "threshold")).astype(int)
        types = {type(label) for labels in self.classes for label in labels}
        dtype = object if len(types) > 1 else None  # NumPy would make them all text.
        if threshold is None:
            places = [part.argmax(-1) for part in self.by_target(chances)]
        elif set(map(len, self.classes)) == {2}:
            least = proportion(threshold, "threshold")
            each = zip(self.by_target(chances), self.positives, strict=True)
            places = [np.where(part[..., i] >= least, i, 1 - i) for part, i in each]
        else:
            raise InputError(
                "threshold decides between two classes, but the net has "
                f"{max(map(len, self.classes))}. Compare predict_proba with it."
            )
        picks = [
            np.array(labels, dtype)[own] for labels, own in zip(self.classes, places, strict=True)
        ]
        return picks[0] if len(picks) == 1 else np.stack(picks, axis=-1)


class Outputs(NamedTuple):
    """A model's outputs `(..., out)`, and what they were before the activation that gave them."""

    values: AnyArray
    before_activation: AnyArray | None = None
    """None if the layers do not end in an activation, as they do not after dropout."""

    def logits(self, head: Head) -> AnyArray | None:
        """What the head's link would make probabilities of, if there is such a thing."""
        if head.link is None:
            return None
        if not head.logits_precede_activation:
            return self.values
        if self.before_activation is None and head.activation != head.link:
            return self.values  # Logarithms of probabilities are logits too.
        return self.before_activation


def split_columns(values: AnyArray, widths: Sequence[int]) -> list[AnyArray]:
    """Cut `(..., sum(widths))` into parts of these widths."""
    return [values[..., start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]
