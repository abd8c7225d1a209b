"""Training many members: sharing them out over cores, devices and hosts, in one run for each group.

An accelerator trains a group of members in one vectorised program. On a CPU that gains nothing,
so each core trains one member after another.
"""

import math
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext
from contextvars import copy_context
from dataclasses import replace
from itertools import cycle, islice, pairwise
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from mlpfit.base.types import DataLike, PyTree
from mlpfit.core import update
from mlpfit.core.objectives import RawTargets, Supervised
from mlpfit.core.optimizers import Optimizer
from mlpfit.core.packing import MAX_FLAT_WEIGHTS
from mlpfit.core.rule import UPDATE_OPTIONS, UpdateRule
from mlpfit.kernel.library import cores
from mlpfit.net.init import init
from mlpfit.net.net import Net
from mlpfit.training import interrupts, turns
from mlpfit.training.devices import Devices, Placement, place, running
from mlpfit.training.engine import Engine
from mlpfit.training.feed.feeds import Resident
from mlpfit.training.feed.shuffling import streams_of
from mlpfit.training.feed.source import DataSource, Schema
from mlpfit.training.history import Ledger
from mlpfit.training.member import Member, milestones
from mlpfit.training.nets import as_models, nets_in, units_of, with_leaves
from mlpfit.training.options import BATCH_SIZE, FIT_OPTIONS, FitOptions, checked
from mlpfit.training.programs import OwnPrograms
from mlpfit.training.run import Run
from mlpfit.training.scoring import evaluate

Group = Sequence[Member]
"""Members that train in one run."""
_ONLY_OF_USERS = {"objective", "scale", "scale_targets", "folds"}
_BRIEF_ROWS = 2**15
_GROUP_SHARE = 0.25
"""The share of free device memory for a group. Its data and its batches take more beside that."""
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_HOSTS_LOOKS = 0.1, 1.0
"""Hosts look together, and their devices stand still until the last has come."""


class Keeper(Protocol):
    """Whoever saves members as they get on."""

    def after_group(self) -> None:
        """Called in the thread of a group that has ended or paused."""

    def look(self, exchange: Callable[[], None]) -> None:
        """Called now and then, on all hosts at once. `exchange` brings in the others' outcomes."""


class Stage(NamedTuple):
    """A stretch of the epochs of equal members."""

    until: int
    """The epoch after which they pause, unless it is their last."""
    show: Callable[[Sequence[Ledger], int], None]
    """Called now and then, with the ledgers of this host's runs and its number of members."""
    keeper: Keeper | None


class Runner:
    """The threads and devices that train members, for one call of a user's.

    Members that are trained for a `Stage` are equals, as those of a sweep are. They are shared out
    over the devices and hosts, and get equal shares of a time limit.

    Otherwise they are led, as those of a table's fit are. The first is trained as a lone fit is: in
    the calling thread, and with its own bar. Each member splits its batches over all the devices,
    and one CPU trains up to `at_once` members side by side. A member that a callback or the time
    limit stops then ends the whole `train`.
    """

    def __init__(
        self,
        devices: Devices,
        *,
        started: float | None = None,
        at_once: int = 1,
    ) -> None:
        """Time limits count from `started`, on the clock of `time.monotonic`."""
        self._started = time.monotonic() if started is None else started
        self.placement = placement = place(devices)
        self._programs = OwnPrograms()
        self._latest: tuple[Member, Engine] | None = None
        is_one_cpu = not placement.accelerated and len(placement.devices) == 1
        self._at_once = min(cores(), at_once) if is_one_cpu else 1

    def member(
        self,
        net: Net,
        data: DataLike,
        *,
        seed: int | None,
        raw_targets: RawTargets | None = None,
        **options: Any,
    ) -> Member:
        """What `Trainer(net, seed=seed, ...).fit(data, ...)` would train, with a loss.

        If `y` has been standardized, `raw_targets` lets metrics see it as it was.
        """
        assert options.keys() <= {*UPDATE_OPTIONS, *FIT_OPTIONS} - _ONLY_OF_USERS
        with self.placement.together():
            fit_options = FitOptions.of(options)
            with running():
                rule = UpdateRule.of(options, net._encoding).with_numbers_as_data()
                assert isinstance(rule.objective, Supervised)
                rule = replace(rule, objective=replace(rule.objective, raw_targets=raw_targets))
                schema = self._schema(rule, net)
                source = DataSource(schema, schema.name_fields(data, None), fit_options)
                streams = streams_of(checked("seed", seed))
                takes_all = update.searches_line(rule, schema.models)
                member = Member.of(rule, net, streams, source, fit_options, searches_line=takes_all)
        if self.placement.spans_hosts:  # The engine likewise takes the first host's weights.
            with running():
                member.shuffler = self.placement.from_each(member.shuffler)[0]
        return member

    def evaluate(self, member: Member, data: DataLike) -> dict[str, float]:
        """What `Trainer.evaluate` gives for a member's net as it stands."""
        outcome = member.outcome()
        start = member.rule, outcome.nets if outcome else member.nets, member.key_data
        with running():
            schema, threads = self._schema(member.rule, member.nets), cores() // self._at_once
            engine = Engine([start], self.placement, threads=threads, own_programs=self._programs)
            rows = schema.dataset(schema.name_fields(data, None))
            return evaluate(engine, rows, context=None, batch_size=BATCH_SIZE)

    def _schema(self, rule: UpdateRule, net: Net) -> Schema:
        models = as_models(net, rule.objective)
        return Schema.of(rule.objective, models, self.placement, net._encoding)

    def train(
        self, members: Sequence[Member], context: PyTree = None, stage: Stage | None = None
    ) -> None:
        """Train the members, each of which then has its `outcome` on every host.

        Equals are trained for a `stage`. Those that are led have none, and are trained to the end.
        """
        if members and stage:
            self._train_on_hosts(members, context, stage)
        elif members:
            self._train_led(members, context)

    def _train_led(self, members: Sequence[Member], context: PyTree) -> None:
        placement = self.placement
        groups: list[Group] = [[member] for member in members]
        if placement.accelerated and len(placement.devices) == 1:
            groups = _stacks(members, placement, self._at_once)
        # The kernel's threads are compiled in, so members get as many in every call.
        threads = max(1, cores() // self._at_once)
        workers = _Workers(groups[1:])

        def train(group: Group, resident: Resident) -> None:
            options, stacked = group[0].options, len(group) > 1
            run = self._begin(group, options, context, resident, threads, stacked=stacked)
            _finish(run)
            outcomes = filter(None, (member.outcome() for member in group))
            if any(own.history.stop_reason in ("callback", "timeout") for own in outcomes):
                workers.stop.set()

        others = [placement] * (min(self._at_once, len(groups)) - 1)
        workers.run(train, placement, others, leaders=groups[0])

    def _train_on_hosts(self, members: Sequence[Member], context: PyTree, stage: Stage) -> None:
        """Train this host's share of equal members, and exchange outcomes with any other hosts."""
        placement, first = self.placement, members[0]
        if not placement.spans_hosts:
            self._train_equals(members, first.options, context, stage, lambda: None)
            return
        # Otherwise a member would be listed with one host's rate and trained with another's.
        numbers = [
            (own.rule, own.batch_size, [n.sizes for n in nets_in(own.nets)]) for own in members
        ]
        placement.require_same(
            members=len(members),
            rows=sum(len(member.training.rows) for member in members),
            epochs=first.options.epochs,
            batch_size=min(first.batch_size, len(first.training.rows)),
            **{"the checksum of lr and vary": zlib.crc32(_as_bytes(numbers))},
        )
        # Each host's share goes by its devices.
        owners = [device.process_index for device in placement.devices]
        places = [i for i in range(len(members)) if owners[i % len(owners)] == jax.process_index()]
        own = [members[i] for i in places]
        sent = milestones(own)

        def exchange() -> None:
            before, sent[:] = sent[:], milestones(own)
            # Trees travel as their leaves, as a caller's own containers may not pickle.
            news = {
                i: outcome._replace(nets=jax.tree.leaves(outcome.nets))
                for i, outcome, old in zip(places, sent, before, strict=True)
                if outcome and outcome is not old
            }
            for host, of_host in enumerate(placement.from_each(news)):
                for i, outcome in of_host.items() if host != jax.process_index() else ():
                    nets = with_leaves(members[i].nets, outcome.nets)
                    members[i].milestone = outcome._replace(nets=nets)

        self._train_equals(own, first.options, context, stage, exchange)
        exchange()

    def _train_equals(
        self,
        members: Sequence[Member],
        first: FitOptions,
        context: PyTree,
        stage: Stage,
        exchange: Callable[[], None],
    ) -> None:
        """`first` are the options of the stage's first member, which another host may train."""
        placement, keeper, until = self.placement, stage.keeper, stage.until
        devices = [place(device) for device in placement.local_devices]
        # Members that took turns would not share a time limit fairly, so a CPU stacks them too.
        stacks = placement.accelerated or first.timeout is not None
        are_brief = not stacks and all(map(_is_brief, members))
        most = _most_workers(placement, stacks=stacks) + are_brief  # More of them are waiting.
        # These are the same however far a checkpoint has got, and so is the rounding in each.
        groups = _stacks(members, devices[0], most) if stacks else [[own] for own in members]
        threads = max(1, cores() // max(1, min(most, len(groups))))
        groups = [part for group in groups for part in _with_work_left(group, until)]
        places = list(islice(cycle(devices), max(1, min(most, len(groups)))))
        workers, calling_back = _Workers(groups), threading.Lock()
        turn = threading.Lock()
        ledgers: list[Ledger] = []
        self._latest = None  # An earlier stage may have had other threads for the kernel.

        def train(group: Group, resident: Resident) -> None:
            turns_left = 1 + workers.waiting.qsize() // len(places)
            options = _among_equals(group[0].options, calling_back, self._started, turns_left)
            # The first of a kind may have to compile, which must not keep the others waiting.
            is_routine = are_brief and self._like(group[0], resident.placement) is not None
            with turns.taking(turn) if is_routine else nullcontext():
                run = self._begin(
                    group, options, context, resident, threads, stacked=stacks, stage=stage
                )
                ledgers.append(run.ledger)
                _finish(run)
            if keeper:
                keeper.after_group()

        def look() -> None:
            stage.show(ledgers[:], sum(map(len, groups)))
            if keeper:
                keeper.look(exchange)

        workers.run(train, placement, places, look=look)

    def _like(self, member: Member, placement: Placement) -> Engine | None:
        """The latest lone engine of this stage, if that was for such nets and batches."""
        other, engine = self._latest or (None, None)
        is_alike = other and other.nets is member.nets and other.batch_size == member.batch_size
        return engine if engine and is_alike and engine.placement == placement else None

    def _begin(
        self,
        group: Group,
        options: FitOptions,
        context: PyTree,
        resident: Resident,
        threads: int,
        *,
        stacked: bool,
        stage: Stage | None = None,
    ) -> Run:
        """The group's run. From now on, each member's outcome is read from it."""
        starts = [(member.rule, member.starting_nets(), member.key_data) for member in group]
        like = self._like(group[0], resident.placement) if stage and not stacked else None
        engine = (like and like.for_another(starts[0])) or Engine(
            starts,
            resident.placement,
            threads=threads,
            stacked=stacked,
            own_programs=self._programs,
        )
        if stage and not stacked:
            self._latest = group[0], engine
        run = Run(
            engine,
            group,
            options,
            context,
            resident,
            self._started,
            until=stage.until if stage else None,
            keeps_milestones=bool(stage and stage.keeper),
            # A leader pauses for its callback anyway, and so shares its helpers' compiled code.
            scores_apart=stage is None and options.callback is not None,
        )
        for member in group:
            member.run = None if member.has_ended else run
        return run


def _finish(run: Run) -> None:
    """Train the run. Its members keep only their outcomes, so that its state can be freed."""
    if run.train():
        for member, outcome in run.milestones().items():
            member.milestone, member.run = outcome, None


def _with_work_left(group: Group, until: int) -> list[Group]:
    """The group, unless all its members have got that far. Those of a run must be equally far."""
    by_epoch = defaultdict(list)
    for member in group:
        if not member.has_ended:
            by_epoch[member.epochs_done].append(member)
    parts = [group] if len(by_epoch) == 1 else by_epoch.values()
    return [own for epoch, own in zip(by_epoch, parts, strict=True) if epoch < max(1, until)]


class _Workers:
    """Threads that each train one group after another, until none is waiting or one fails."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.waiting: SimpleQueue[Group] = SimpleQueue()
        for group in groups:
            self.waiting.put(group)
        self.stop = threading.Event()
        """It ends the runs in the other threads, and no further group is begun."""

    def run(
        self,
        train: Callable[[Group, Resident], None],
        placement: Placement,
        places: Sequence[Placement],
        *,
        leaders: Group = (),
        look: Callable[[], None] = lambda: None,
    ) -> None:
        """Start a thread for each of the `places`, and wait for those of every host.

        With `leaders`, this thread trains those on the whole `placement`, and then helps the
        others. While it waits, it calls `look` now and then.
        """

        def work(own_place: Placement, ending: threading.Event, first: Group = ()) -> None:
            """Train any `first` group, and then those that wait, until `ending` is set."""
            interrupts.stop_request.set(ending)
            resident = Resident(own_place)
            try:
                with running():
                    if first:
                        train(first, resident)
                    while not (self.stop.is_set() or ending.is_set()) and (group := self._next()):
                        train(group, resident)
            except BaseException:
                self.stop.set()
                raise

        seconds = _SECONDS_BETWEEN_HOSTS_LOOKS if placement.spans_hosts else _SECONDS_BETWEEN_LOOKS
        with (
            interrupts.deferred() as interrupt,
            ThreadPoolExecutor(max(1, len(places)), "mlpfit") as pool,
            ExitStack() as at_end,  # However this block ends, the threads stop before it waits.
        ):
            at_end.callback(self.stop.set)
            busy = {pool.submit(work, own, self.stop) for own in places}
            if leaders:
                copy_context().run(work, placement, interrupt, leaders)
            while placement.on_any_host(bool(busy)):
                done, busy = wait(busy, timeout=seconds, return_when=FIRST_EXCEPTION)
                with placement.together():
                    for future in done:
                        future.result()
                if placement.interrupted_anywhere(here=interrupt.is_set()):
                    raise KeyboardInterrupt
                look()

    def _next(self) -> Group:
        try:
            return self.waiting.get_nowait()
        except Empty:
            return ()


def _as_bytes(numbers: PyTree) -> bytes:
    return np.array(jax.tree.leaves(numbers), np.float32).tobytes()


def searches_line(optimizer: Optimizer) -> bool:
    """Whether an optimizer needs all the rows in each batch."""
    rule, net = UpdateRule.of({"optimizer": optimizer}), init([1, 1], seed=0)
    return update.searches_line(rule, as_models(net, rule.objective))


def _is_brief(member: Member) -> bool:
    """Whether setting it up takes about as long as training it."""
    options, sizes = member.options, [net.sizes for net in nets_in(member.nets)]
    if options.callback or options.log or len(member.training.rows) * options.epochs > _BRIEF_ROWS:
        return False
    return sum(a * b for own in sizes for a, b in pairwise(own)) <= MAX_FLAT_WEIGHTS


def _most_workers(placement: Placement, *, stacks: bool) -> int:
    devices = len(placement.local_devices)
    spare = 0 if stacks else 1  # It gets the next member ready while the others train.
    return devices if placement.accelerated else max(devices, cores() + spare)


def _stacks(members: Sequence[Member], placement: Placement, workers: int) -> list[Group]:
    """Members that can share a run, in even groups that fit a device."""
    groups: list[Group] = []
    by_kind = defaultdict(list)
    for member in members:
        by_kind[_kind_of(member)].append(member)
    for alike in by_kind.values():
        most = max(1, int(_GROUP_SHARE * placement.free_bytes() / _bytes_needed(alike[0])))
        rounds = math.ceil(len(alike) / (most * workers))
        size = math.ceil(len(alike) / (rounds * workers))
        groups += [alike[i : i + size] for i in range(0, len(alike), size)]
    return groups


def _kind_of(member: Member) -> Hashable:
    """What members must have in common to be stacked."""
    data = [own for own in (member.training, member.validation) if own]
    nets = nets_in(member.nets)
    return (
        jax.tree.structure((member.rule, units_of(member.nets))),
        # Layers are compiled in. Where the rule has their dropout, nets may differ in just that.
        *(_without_dropout(net) if member.rule.dropout else net.layers for net in nets),
        *((name, f.shape[1:], f.dtype) for own in data for name, f in own.fields.items()),
        member.options.of_run,
        member.batch_size,
        # Batches that are not padded have to be equally short.
        member.width() or tuple(len(own.rows) for own in data),
    )


def _without_dropout(net: Net) -> Hashable:
    return tuple(tuple((vars(layer) | {"dropout": 0}).values()) for layer in net.layers)


def _bytes_needed(member: Member) -> int:
    """A generous guess: three states and a gradient, and each layer's values both ways."""
    models = as_models(member.nets, member.rule.objective)
    weights = sum(leaf.size for leaf in jax.tree.leaves(models))
    units = sum(sum(net.sizes) for net in nets_in(member.nets))
    rows = max(256, member.width() or min(member.batch_size, len(member.training.rows)))
    floats = 16 * weights + 4 * rows * units
    return 4 * floats


def _among_equals(
    options: FitOptions, lock: threading.Lock, started: float, turns_left: int
) -> FitOptions:
    """A group's options: with no bar, and with the user's functions run by one thread at a time.

    Groups that take turns divide the time that is left, so that the last is trained too.
    """

    def locked(function: Callable[[Any], object]) -> Callable[[Any], object]:
        def call(argument: object) -> object:
            with lock:
                return function(argument)

        return call

    timeout, spent = options.timeout, time.monotonic() - started
    if timeout is not None and spent < timeout:
        timeout = spent + (timeout - spent) / turns_left
    return replace(
        options,
        callback=locked(options.callback) if options.callback else None,
        log=locked(options.logger) if options.logger else False,
        progress=False,
        timeout=timeout,
    )
