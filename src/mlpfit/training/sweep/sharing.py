"""Sharing the members of a sweep out over hosts. On one host, this changes nothing.

Trees travel as their leaves, as a caller's own containers may not pickle.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from mlpfit.base.types import PyTree
from mlpfit.training.feed import hosts
from mlpfit.training.feed.placement import Placement
from mlpfit.training.fit_options import FitOptions
from mlpfit.training.sweep import workers
from mlpfit.training.sweep.grid import Start
from mlpfit.training.sweep.workers import Job, Outcome, Outcomes


def first_hosts_starts(placement: Placement, starts: list[Start]) -> list[Start]:
    """With its seeds and weights, as each host may have drawn its own."""
    if not placement.spans_hosts:
        return starts
    hosts.require_same(placement, **{"the number of settings times seeds": len(starts)})
    own = [(start.seed, jax.tree.leaves(start.nets)) for start in starts]
    first, *_ = hosts.from_each(own if hosts.is_first(placement) else [])
    with hosts.together(placement):
        return [
            replace(start, seed=seed, nets=_with_leaves(start.nets, leaves))
            for start, (seed, leaves) in zip(starts, first, strict=True)
        ]


def train(
    jobs: Sequence[Job],
    placement: Placement,
    options: FitOptions,
    context: PyTree,
    started: float,
    outcomes: Outcomes,
) -> None:
    """Each host trains a share that goes by its devices, and all get every outcome."""
    if not placement.spans_hosts:
        workers.train(jobs, placement, options, context, started, outcomes)
        return
    _require_same_call(jobs, placement, options)
    owners = [device.process_index for device in placement.devices]
    own = [i for i in range(len(jobs)) if owners[i % len(owners)] == jax.process_index()]
    workers.train([jobs[i] for i in own], placement, options, context, started, outcomes)
    sent = {}
    for i in own:
        nets, history, figures = outcomes.ended[jobs[i]]
        sent[i] = jax.tree.leaves(nets), history, figures
    for of_host in hosts.from_each(sent):
        for i, (leaves, history, figures) in of_host.items():
            outcomes.ended[jobs[i]] = Outcome(_with_leaves(jobs[i].nets, leaves), history, figures)


def _require_same_call(jobs: Sequence[Job], placement: Placement, options: FitOptions) -> None:
    """Otherwise a member would be listed with one host's rate and trained with another's."""
    numbers = np.array(jax.tree.leaves([job.rule for job in jobs]), np.float32)
    hosts.require_same(
        placement,
        members=len(jobs),
        rows=sum(len(job.member.batching.data.rows) for job in jobs),
        epochs=options.epochs,
        batch_size=jobs[0].member.batching.batch_size,
        **{"the checksum of lr and vary": zlib.crc32(numbers.tobytes())},
    )


def _with_leaves(tree: PyTree, leaves: list[PyTree]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
