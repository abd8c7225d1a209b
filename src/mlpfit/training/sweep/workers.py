"""Sharing the members of a sweep out over cores and devices.

An accelerator trains a group of members in one vectorised program. On a CPU that gains nothing,
so each core trains one member after another.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar

import jax

from mlpfit.base.types import AnyArray, Device, PyTree
from mlpfit.core import settings
from mlpfit.core.rule import UpdateRule
from mlpfit.net.net import Net
from mlpfit.training import interrupts, programs, trees
from mlpfit.training.engine import Engine
from mlpfit.training.feed import hosts
from mlpfit.training.feed.placement import Placement, cores, memory_advice, place
from mlpfit.training.feed.resident import Resident
from mlpfit.training.fit_options import FitOptions
from mlpfit.training.history import History
from mlpfit.training.ledger import Ledger
from mlpfit.training.member import Member
from mlpfit.training.progress import Progress
from mlpfit.training.run import Run

Argument = TypeVar("Argument")
_GROUP_SHARE = 0.25
"""Of the free device memory. The data may take as much again, and a chunk of batches some more."""
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_HOSTS_LOOKS = 0.1, 1.0
"""Hosts look together, and their devices stand still until the last has come."""


@dataclass(frozen=True, eq=False)
class Job:
    """One member, with what it takes to train it."""

    rule: UpdateRule
    nets: PyTree
    key_data: AnyArray
    member: Member


class Outcome(NamedTuple):
    """What a job ends with."""

    nets: PyTree
    history: History
    figures: dict[str, float]
    """Those of the epoch that the nets are from."""


class Outcomes:
    """What jobs have come to. It can be read after an error, even while threads still train."""

    def __init__(self) -> None:
        self.ended: dict[Job, Outcome] = {}
        self._under_way: dict[Sequence[Job], Run] = {}

    def begin(self, group: Sequence[Job], run: Run) -> None:
        self._under_way[group] = run

    def end(self, group: Sequence[Job]) -> None:
        self.ended.update(_outcomes_of(group, self._under_way[group]))
        del self._under_way[group]

    def so_far(self) -> dict[Job, Outcome]:
        """Of the jobs that have ended, and of those that have made an update."""
        found: dict[Job, Outcome] = {}
        for group, run in self._under_way.copy().items():
            # A device that has failed must not cost the members that had ended.
            with settings.for_running(), suppress(MemoryError, jax.errors.JaxRuntimeError):
                found.update(_outcomes_of(group, run))
        return found | self.ended


def is_stacked(placement: Placement, options: FitOptions) -> bool:
    """Whether members are trained in groups, each by one vectorised program."""
    # Members that took turns would not share a time limit fairly, so then a CPU stacks them too.
    return placement.accelerated or options.timeout is not None


def train(
    jobs: Sequence[Job],
    placement: Placement,
    options: FitOptions,
    context: PyTree,
    started: float,
    outcomes: Outcomes,
) -> None:
    """Train this host's jobs, on threads that each take one group after another."""
    local = placement.local
    stacked, devices = is_stacked(local, options), local.devices
    workers = _most_workers(local, stacked=stacked)
    waiting: SimpleQueue[Sequence[Job]] = SimpleQueue()
    for group in _groups(jobs, local, workers) if stacked else ([job] for job in jobs):
        waiting.put(tuple(group))
    workers = max(1, min(workers, waiting.qsize()))
    kernel_threads = max(1, cores() // workers)
    workers_options = _for_workers(options)
    stop = threading.Event()
    own_programs: programs.OwnPrograms = {}
    ledgers: list[Ledger] = []

    def work(device: Device) -> None:
        interrupts.stop_request.set(stop)
        resident = Resident(place(device))
        with settings.for_running(), memory_advice():
            while not stop.is_set():
                try:
                    group = waiting.get_nowait()
                except Empty:
                    return
                turns_left = 1 + waiting.qsize() // workers
                train_group(group, resident, _with_share(workers_options, started, turns_left))

    def train_group(group: Sequence[Job], resident: Resident, own_options: FitOptions) -> None:
        starts = [trees.start_of(job.nets, job.rule, job.key_data) for job in group]
        with programs.sharing(own_programs):
            engine = Engine(starts, resident.placement, stacked=stacked, threads=kernel_threads)
        run = Run(
            engine=engine,
            members=[job.member for job in group],
            options=own_options,
            context=context,
            resident=resident,
            started=started,
            net_of=lambda i: _nets_of(group[i], i, engine.fetch(engine.state.model)),
        )
        ledgers.append(run.ledger)
        outcomes.begin(group, run)
        run.train()
        outcomes.end(group)
        for job in group:
            job.member.batching.order.forget()

    wants_bar = options.progress if hosts.is_first(placement) else False
    seconds = _SECONDS_BETWEEN_HOSTS_LOOKS if placement.spans_hosts else _SECONDS_BETWEEN_LOOKS
    with (
        interrupts.deferred() as interrupt,
        closing(Progress(wants_bar, options.timeout)) as progress,
        ThreadPoolExecutor(workers, "mlpfit") as pool,
    ):
        try:
            running = {pool.submit(work, devices[i % len(devices)]) for i in range(workers)}
            while any(hosts.on_any_host(placement, bool(running))):
                done, running = wait(running, timeout=seconds, return_when=FIRST_EXCEPTION)
                with hosts.together(placement):
                    for future in done:
                        future.result()
                if hosts.interrupted_anywhere(placement, here=interrupt.is_set()):
                    raise KeyboardInterrupt
                if progress.is_due(last=not running):
                    _show(progress, ledgers[:], len(jobs), options.epochs)
        finally:
            stop.set()


def _most_workers(placement: Placement, *, stacked: bool) -> int:
    if placement.accelerated:
        return len(placement.devices)
    spare = 0 if stacked else 1  # It gets the next member ready while the others train.
    return max(len(placement.devices), cores() + spare)


def _outcomes_of(group: Sequence[Job], run: Run) -> Iterator[tuple[Job, Outcome]]:
    """As the run stands now. A member that was cut off before its first update has none."""
    engine, ledger = run.engine, run.ledger
    # A run that raised has not gone back to the best epochs of the members that had ended.
    ends_on_best = ledger.ending_on_best()
    last = engine.fetch(engine.state.model)
    best = engine.fetch(run.best.model) if ends_on_best.any() else last
    for i, job in enumerate(group):
        history = ledger.history(i)
        if history.stop_reason is None:  # A second Ctrl-C does not wait for the threads.
            history = History(history, "interrupted", history.best_epoch)
        if ledger.steps[i] or history.stop_reason != "interrupted":
            nets = _nets_of(job, i, best if ends_on_best[i] else last)
            yield job, Outcome(nets, history, ledger.final_figures(i))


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
    structure = jax.tree.structure((job.rule, trees.units_of_tree(job.nets)))
    shared: tuple[Hashable, ...] = structure, batching.width
    if not job.rule.objective.has_one_net:  # An objective's nets have their dropout compiled in.
        shared += tuple(net.layers for net in jax.tree.leaves(job.nets) if isinstance(net, Net))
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


def _with_share(options: FitOptions, started: float, turns_left: int) -> FitOptions:
    """Groups that take turns divide the time that is left, so that the last is trained too."""
    spent = time.monotonic() - started
    if options.timeout is None or spent >= options.timeout:
        return options
    return replace(options, timeout=spent + (options.timeout - spent) / turns_left)


def _show(progress: Progress, ledgers: Sequence[Ledger], members: int, epochs: int) -> None:
    """`ledgers` are those of the groups that have begun."""
    finished = sum(int((~ledger.running).sum()) for ledger in ledgers)
    begun = sum(
        int(ledger.steps[ledger.running].sum()) / (ledger.steps_per_epoch * max(1, epochs))
        for ledger in ledgers
    )
    rows = sum(int(ledger.rows.sum()) for ledger in ledgers)
    where = f"{finished}/{members} nets"
    progress.show((finished + begun) / members, where, rows, last=finished == members)
