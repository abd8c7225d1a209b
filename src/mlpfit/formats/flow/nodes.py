"""The values that a model computes from its inputs, each with the step that gives it."""

from collections.abc import Callable
from dataclasses import dataclass

from mlpfit.base.types import AnyArray, Doubles
from mlpfit.base.vocabulary import Spec
from mlpfit.net.activations import ACTIVATIONS, NORMS
from mlpfit.net.affine import Scaling


@dataclass(frozen=True)
class Input:
    """The model's inputs."""


@dataclass(frozen=True, eq=False)
class Product:
    """`x @ kernel`. Its bias is a `Scaling` that follows."""

    kernel: AnyArray
    trainable: bool


@dataclass(frozen=True)
class ZeroBias:
    """A bias that changes no prediction, but is there to be trained."""


@dataclass(frozen=True)
class Link:
    """The sum of the first source and of the second, which comes from before one of its layers."""


@dataclass(frozen=True)
class Drop:
    """Dropout, which changes no prediction."""

    rate: float


@dataclass(frozen=True)
class Activate:
    """One of our activations."""

    spec: Spec

    def __call__(self, x: AnyArray) -> AnyArray:
        return ACTIVATIONS.bind(self.spec)(x)


@dataclass(frozen=True)
class Normalize:
    """One of our norms, with no gain or offset."""

    spec: Spec

    def __call__(self, x: AnyArray) -> AnyArray:
        return NORMS.bind(self.spec)(x)


@dataclass(frozen=True)
class Clip:
    """Keeping values within bounds, which may be infinite."""

    low: float
    high: float

    def __call__(self, x: Doubles) -> Doubles:
        return x.clip(self.low, self.high)


@dataclass(frozen=True, eq=False)
class Term:
    """Any other operation within a row. A net can have it only as part of a formula."""

    function: Callable[..., AnyArray]
    operands: tuple[AnyArray | None, ...]
    """Constants, with None for each source in turn."""

    def __call__(self, *sources: Doubles) -> AnyArray:
        given = iter(sources)
        return self.function(*(next(given) if each is None else each for each in self.operands))


Step = Input | Product | ZeroBias | Link | Drop | Activate | Normalize | Clip | Scaling | Term


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value for each row of the inputs."""

    step: Step
    sources: tuple["Node", ...]
    width: int
    place: str
    """What a message calls it."""
    number: int
    """It is above that of each source."""
    depth: int
    """The most products on a way to it from the inputs."""
