"""How the recipe trains where the caller does not say: batches, epochs, rate and loss."""

import math

import numpy as np

from mlpfit.base.checks import non_negative
from mlpfit.base.errors import InputError
from mlpfit.core.losses import BINARY, CATEGORICAL, SPARSE, Loss, link_of, parse_loss
from mlpfit.core.optimizers import Optimizer, Schedule, Scheduled
from mlpfit.net.head import Head
from mlpfit.net.net import Net, head_of
from mlpfit.recipe import optimizing
from mlpfit.recipe.choices import TrainingChoices
from mlpfit.recipe.starting import ScaledNet
from mlpfit.training.trainer import Trainer

_BATCH_SIZES = {1024: 32, 8192: 128, 2**19: 256, math.inf: 1024}
"""For fewer than so many rows. They are few, so that tables of like length share compiled code."""
_STEPS, _MOST_STEPS = 4000, 100_000
_FEWEST_EPOCHS, _MOST_EPOCHS = 40, 256
_LR, _LR_BATCH = 0.05, 256
"""Smaller batches are noisier, so their rate falls with the root of their size."""
_STEADY_SHARE = 0.25
"""Of the peak rate, for training that has no planned end."""


def batch_size_for(rows: int) -> int:
    return next(size for limit, size in _BATCH_SIZES.items() if rows < limit)


def epochs_for(steps_per_epoch: int) -> int:
    wanted = int(np.clip(math.ceil(_STEPS / steps_per_epoch), _FEWEST_EPOCHS, _MOST_EPOCHS))
    return max(2, min(wanted, _MOST_STEPS // steps_per_epoch))


def trainer_for(
    start: ScaledNet, choices: TrainingChoices, batch_size: int, steps: int | None
) -> Trainer[Net]:
    """A trainer for a run of that many steps, or with None for one that has no planned end."""
    optimizer, lr = _optimizer_and_rate(choices, batch_size, steps)
    return Trainer(
        start.net,
        optimizer=optimizer,
        lr=lr,
        loss=_loss(head_of(start.net), choices.loss),
        metrics=() if choices.metrics is None else choices.metrics,
        clip_norm=choices.clip_norm,
        seed=choices.seed,
        devices=choices.devices,
        precision="highest" if choices.precision is None else choices.precision,
    )


def _optimizer_and_rate(
    choices: TrainingChoices, batch_size: int, steps: int | None
) -> tuple[Optimizer, float | Schedule | None]:
    if choices.optimizer is not None:
        return choices.optimizer, choices.lr
    if callable(choices.lr):
        return optimizing.adam_with_gains, choices.lr
    if choices.lr is None:
        peak = _LR * min(1, batch_size / _LR_BATCH) ** 0.5
    else:
        peak = non_negative(choices.lr, "lr")
    if not steps:
        return optimizing.adam_with_gains, peak * _STEADY_SHARE
    return optimizing.adam_with_gains, Scheduled(optimizing.warm_cosine, (peak, steps))


def _loss(head: Head, chosen: Loss | None) -> Loss:
    if chosen is None:
        return _loss_for(head)
    loss = parse_loss(chosen)
    if head.is_exclusive and loss == SPARSE:
        return CATEGORICAL  # The same loss, for the one-hot labels that a problem holds.
    if link_of(loss) and head.link is None and head.activation == "linear":
        raise InputError(
            f"loss is {loss!r}, which would train logits, but the target is read as numbers. Give "
            "task='classification', or a net that ends in sigmoid or softmax."
        )
    return chosen


def _loss_for(head: Head) -> Loss:
    if not head.is_exclusive:
        return "mse"
    if head.link == "sigmoid" and head.activation in ("sigmoid", "linear"):
        return BINARY
    if head.activation == "linear":
        return optimizing.SmoothedCrossEntropy(head)
    if head.logits_precede_activation and len(head.classes) == 1:
        return CATEGORICAL
    ending = head.activation or "a step after its activation"
    raise InputError(f"A last layer with {ending} cannot give these classes' chances.")
