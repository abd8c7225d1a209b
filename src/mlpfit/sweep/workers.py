"""Sharing the members of a sweep out over cores and devices.

An accelerator trains a group of members in one vectorised program. On a CPU that gains nothing,
so each core trains one member after another.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import TypeVar

import jax

from mlpfit.backend import settings
from mlpfit.base.types import AnyArray, PyTree
from mlpfit.core.rule import UpdateRule
from mlpfit.data.feeds import Resident
from mlpfit.data.placement import Device, Placement, cores, memory_advice, place
from mlpfit.display.progress import Progress
from mlpfit.engine.engine import Engine
from mlpfit.net.net import Net
from mlpfit.training import interrupts, trees
from mlpfit.training.fit_options import FitOptions
from mlpfit.training.member import Member
from mlpfit.training.run import Run

Argument = TypeVar("Argument")
_GROUP_SHARE = 0.25
"""Of the free device memory. The data may take as much again, and a chunk of batches some more."""


@dataclass(eq=False)
class Job:
    """One member, with what it takes to train it."""

    rule: UpdateRule
    nets: PyTree
    """At first the starting net, and in the end the trained one."""
    key_data: AnyArray
    member: Member


def is_stacked(placement: Placement, options: FitOptions) -> bool:
    """Whether members are trained in groups, each by one vectorised program."""
    # Members that took turns would not share a time limit fairly, so then a CPU stacks them too.
    return placement.accelerated or options.timeout is not None


def train(
    jobs: Sequence[Job], placement: Placement, options: FitOptions, context: PyTree, started: float
) -> None:
    """Train every job, on threads that each take one group after another."""
    stacked, devices = is_stacked(placement, options), placement.devices
    workers = _most_workers(placement, stacked=stacked)
    waiting: SimpleQueue[Sequence[Job]] = SimpleQueue()
    for group in _groups(jobs, placement, workers) if stacked else ([job] for job in jobs):
        waiting.put(group)
    workers = min(workers, waiting.qsize())
    kernel_threads = max(1, cores() // workers)
    workers_options = _for_workers(options)
    stop = threading.Event()

    def work(device: Device) -> None:
        interrupts.stop_request.set(stop)
        resident = Resident(place(device))
        with settings.for_running(), memory_advice():
            while not stop.is_set():
                try:
                    group = waiting.get_nowait()
                except Empty:
                    return
                train_group(group, resident)

    def train_group(group: Sequence[Job], resident: Resident) -> None:
        starts = [trees.start_of(job.nets, job.rule, job.key_data) for job in group]
        engine = Engine(starts, resident.placement, stacked=stacked, threads=kernel_threads)
        Run(
            engine=engine,
            members=[job.member for job in group],
            options=workers_options,
            context=context,
            resident=resident,
            started=started,
            net_of=lambda i: _nets_of(group[i], i, engine.fetch(engine.state.model)),
        ).train()
        trained = engine.fetch(engine.state.model)
        for i, job in enumerate(group):
            job.nets = _nets_of(job, i, trained)
            job.member.batching.forget_order()

    with (
        interrupts.deferred() as interrupt,
        closing(Progress(options.progress, options.timeout)) as progress,
        ThreadPoolExecutor(workers, "mlpfit") as pool,
    ):
        try:
            running = {pool.submit(work, devices[i % len(devices)]) for i in range(workers)}
            while running and not interrupt.is_set():
                done, running = wait(running, timeout=0.1, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if progress.is_due(last=not running):
                    _show(progress, [job.member for job in jobs], options.epochs)
        finally:
            stop.set()


def _most_workers(placement: Placement, *, stacked: bool) -> int:
    if placement.accelerated:
        return len(placement.devices)
    spare = 0 if stacked else 1  # It gets the next member ready while the others train.
    return max(len(placement.devices), cores() + spare)


def _nets_of(job: Job, index: int, stacked_models: PyTree) -> PyTree:
    return trees.snapshot(job.nets, jax.tree.map(lambda leaf: leaf[index, ...], stacked_models))


def _groups(jobs: Sequence[Job], placement: Placement, workers: int) -> Iterator[Sequence[Job]]:
    """Members that can share a program, in even groups that fit a device."""
    by_program = defaultdict(list)
    for job in jobs:
        by_program[_program_of(job)].append(job)
    for alike in by_program.values():
        most = max(1, int(_GROUP_SHARE * placement.free_bytes() / _bytes_needed(alike[0])))
        rounds = math.ceil(len(alike) / (most * workers))
        size = math.ceil(len(alike) / (rounds * workers))
        yield from (alike[i : i + size] for i in range(0, len(alike), size))


def _program_of(job: Job) -> Hashable:
    """What members must have in common to be stacked."""
    batching, validation = job.member.batching, job.member.validation
    shared = jax.tree.structure((job.rule, trees.units_of_tree(job.nets))), batching.width
    if job.rule.objective.allows_padding:
        return shared
    # Short batches are not padded, so they have to be equally short.
    return shared, len(batching.data.rows), len(validation.rows) if validation else 0


def _bytes_needed(job: Job) -> int:
    """A generous guess: three states and a gradient, and each layer's values both ways."""
    models = trees.as_models(job.nets, job.rule.objective)
    weights = sum(leaf.size for leaf in jax.tree.leaves(models))
    units = sum(sum(net.sizes) for net in jax.tree.leaves(job.nets) if isinstance(net, Net))
    rows = max(256, job.member.batching.width)
    floats = 16 * weights + 4 * rows * units
    return 4 * floats


def _for_workers(options: FitOptions) -> FitOptions:
    """With no bar, and with the user's functions kept from running in two threads at once."""
    lock = threading.Lock()

    def locked(function: Callable[[Argument], object]) -> Callable[[Argument], object]:
        def call(argument: Argument) -> object:
            with lock:
                return function(argument)

        return call

    return replace(
        options,
        callback=locked(options.callback) if options.callback else None,
        log=locked(options.logger) if options.logger else False,
        progress=False,
    )


def _show(progress: Progress, members: Sequence[Member], epochs: int) -> None:
    running = [member for member in members if member.stop_reason is None]
    finished = len(members) - len(running)
    begun = sum(member.steps / (member.batching.steps_per_epoch * epochs) for member in running)
    rows = sum(member.rows for member in members)
    where = f"{finished}/{len(members)} nets"
    progress.show((finished + begun) / len(members), where, rows, last=not running)
