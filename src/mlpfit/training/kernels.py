"""Whether an engine's programs run on the CPU kernel."""

import jax

from mlpfit.base.types import PyTree
from mlpfit.core.model import models_in
from mlpfit.core.route import suits_kernel
from mlpfit.core.rule import UpdateRule
from mlpfit.kernel import choice
from mlpfit.training.feed.placement import Placement


def kernel_for(
    rule: UpdateRule, models: PyTree, placement: Placement, threads: int
) -> choice.Kernel | None:
    """None stands for XLA, and then the reason is logged."""
    suited = [model for model in models_in(models) if suits_kernel(model.layers)]
    if placement.accelerated or len(placement.devices) > 1:
        choice.explain_xla("the kernel is for one CPU device")
    elif rule.precision == "bfloat16":
        choice.explain_xla("the kernel computes in float32, not bfloat16")
    elif not suited:
        choice.explain_xla(
            "the kernel cannot compute these layers (a softmax must be at the very end)"
        )
    else:
        largest_layer = max(array.size for array in jax.tree.leaves(suited))
        return choice.choose(threads, largest_layer)
    return None
