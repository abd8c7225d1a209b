"""What a stack of layers hands to a loss."""

from typing import NamedTuple

from jaxtyping import Array, Float

from mlpfit.net.head import Head


class Outputs(NamedTuple):
    """A model's outputs, and what they were before the activation that gave them."""

    values: Float[Array, "*batch out"]
    before_activation: Float[Array, "*batch out"] | None = None
    """None if the layers do not end in an activation, as they do not after dropout."""

    def logits(self, head: Head) -> Float[Array, "*batch out"] | None:
        """What the head's link would make probabilities of, if there is such a thing."""
        if head.link is None:
            return None
        if not head.logits_precede_activation:
            return self.values
        if self.before_activation is None and head.activation != head.link:
            return self.values  # Logarithms of probabilities are logits too.
        return self.before_activation
