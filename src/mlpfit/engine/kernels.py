"""Whether an engine's programs run on the CPU kernel."""

from typing import Any

import jax

from mlpfit.core.learning import Learner
from mlpfit.core.model import is_model
from mlpfit.core.route import suits_kernel
from mlpfit.data.placement import Placement
from mlpfit.kernel import choice


def kernel_for(
    learner: Learner, models: Any, placement: Placement, threads: int
) -> choice.Kernel | None:
    """None stands for XLA, and then the reason is logged."""
    parts = filter(is_model, jax.tree.leaves(models, is_leaf=is_model))
    suited = [model for model in parts if suits_kernel(model.layers)]
    if placement.accelerated or len(placement.devices) > 1:
        choice.explain_xla("the kernel is for one CPU device")
    elif learner._precision == "bfloat16":
        choice.explain_xla("the kernel computes in float32, not bfloat16")
    elif not suited:
        choice.explain_xla("the kernel needs a net with no softmax before its very end")
    else:
        return choice.choose(threads, max(array.size for array in jax.tree.leaves(suited)))
    return None
