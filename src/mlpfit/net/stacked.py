"""`StackedNets`: the members of a stacked model, as nets."""

from mlpfit.net.net import Net


class StackedNets(list["Net | StackedNets"]):
    """A list of nets that an objective is given as one `Model`, with a first axis of members.

    With more such axes, its items are stacks themselves. To `jax.tree` it is a container of its
    own kind, so mapping a tree keeps it stacked. Pickles name this class, and open without JAX.
    """

    def nets(self) -> list[Net]:
        """All of them, however many axes there are."""
        return [net for own in self for net in ([own] if isinstance(own, Net) else own.nets())]


def is_stacked(node: object) -> bool:
    return isinstance(node, StackedNets)
