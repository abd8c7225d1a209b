"""How many steps one compiled call makes.

A chunk should stay in the cache, and end in well under a second, for Ctrl-C and time limits.
"""

from typing import NamedTuple

from mlpfit.training.feed.placement import Placement
from mlpfit.training.feed.timetable import Timetable


class Limits(NamedTuple):
    """The most that one chunk may hold and do."""

    bytes: float
    flops: float
    steps: int


CPU = Limits(bytes=2**23, flops=2e10, steps=1024)
ACCELERATOR = Limits(bytes=2**28, flops=1e12, steps=256)
_STACKED_BYTES = 2**30
"""Each member has batches of its own, so on an accelerator a chunk of many may be larger."""
_SHARE_OF_DEVICE = 1 / 16
"""Three chunks can be there at once: one that is read, one that runs and one that waits."""
_ROWS_A_MEMBER = 2**17
"""An accelerator gathers a chunk's whole capacity. Wide batches need no great one to be fast."""
_FLOPS_A_WEIGHT_AND_ROW = 6
_FLOPS_A_WEIGHT_UPDATE = 100
"""More than its arithmetic, as an update is bound by memory."""
UNROLL = 4
"""The steps in one turn of an accelerator's loop. Four take twice as long to compile as one."""
_FIXED_LENGTHS = (1, UNROLL, 32, 128)
"""A fixed loop pays for its empty steps, but each length is compiled anew. So there are a few."""
_SHORT_STACKS = (UNROLL, 32)
"""Capacities that spare a sweep with short epochs the gathering of batches that it never reads."""


def flops_a_step(weights: int, rows: int) -> int:
    return weights * (_FLOPS_A_WEIGHT_AND_ROW * rows + _FLOPS_A_WEIGHT_UPDATE)


def capacities(timetable: Timetable, epochs: int, weights: int, placement: Placement) -> list[int]:
    """The numbers of steps that chunks may be compiled for.

    The run has to pause after that many `epochs`, and its members have that many `weights` in all.
    """
    most = _most_steps(timetable, weights, placement)
    if placement.needs_fixed_loops:
        return [min(length, most) for length in _FIXED_LENGTHS]
    if placement.accelerated and len(timetable.batchings) > 1:
        wanted = epochs * timetable.steps_per_epoch
        return [min([most, *(length for length in _SHORT_STACKS if length >= wanted)])]
    return [most]


def _most_steps(timetable: Timetable, weights: int, placement: Placement) -> int:
    members, width = len(timetable.batchings), timetable.width
    limits = _accelerator_limits(members, width, placement) if placement.accelerated else CPU
    row_bytes = sum(field.row_bytes for field in timetable.fields.values())
    by_bytes = limits.bytes / max(1, members * width * row_bytes)
    steps = max(1, int(min(by_bytes, limits.flops / flops_a_step(weights, width), limits.steps)))
    has_whole_turns = placement.accelerated and steps > UNROLL
    return steps - steps % UNROLL if has_whole_turns else steps


def _accelerator_limits(members: int, width: int, placement: Placement) -> Limits:
    wanted_bytes = ACCELERATOR.bytes if members == 1 else _STACKED_BYTES
    return ACCELERATOR._replace(
        bytes=min(wanted_bytes, _SHARE_OF_DEVICE * placement.total_bytes()),
        steps=min(ACCELERATOR.steps, max(UNROLL, _ROWS_A_MEMBER // width)),
    )
