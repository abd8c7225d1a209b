"""The checkpoint of a sweep: what has become of each member, and which call they belong to."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from mlpfit.base.errors import InputError, told, warn
from mlpfit.base.files import about
from mlpfit.base.saving import check_writable, remove_drafts_of, write_atomically
from mlpfit.base.types import Json, PyTree
from mlpfit.training import checkpoint_file, extra, history
from mlpfit.training.checkpoint_file import Arrays
from mlpfit.training.devices import Placement
from mlpfit.training.member import Member, Outcome, Pause, milestones
from mlpfit.training.nets import with_leaves

_FREE_SECONDS, _SHARE_OF_TIME = 0.25, 0.1
"""Writing may take so long, and beyond that this share of the call's time."""
_SECONDS_BETWEEN, _SHARE_AT_RISK = (1.0, 300.0), 0.05
"""While no member ends, it is written after this share of the time so far, within these bounds."""


class Call(NamedTuple):
    """What a checkpoint knows of its call."""

    seeds: list[int]
    """A call that was given none takes these over."""
    parts: dict[str, str]
    functions: dict[str, str]
    """These two are as in `fingerprint`."""

    def check_is_same_as(self, stored: "Call") -> None:
        names = self.parts | stored.parts
        others = [name for name in names if self.parts.get(name) != stored.parts.get(name)]
        if any(stored.functions.get(key, own) != own for key, own in self.functions.items()):
            others.append("what a loss, objective, optimizer or schedule of yours computes")
        if others:
            raise InputError(
                f"This checkpoint is of a call that differs in {others[0]}, so it has been left "
                "alone. Make the same call, or give another path."
            )


class Stored(NamedTuple):
    """A checkpoint that has been read. Each outcome has the leaves of its nets."""

    call: Call
    outcomes: dict[int, Outcome]


def read(path: Path, placement: Placement) -> Stored | None:
    """The first host's file, if there is one. The others need not be able to see it."""
    stored = None
    with placement.together():
        if placement.is_first and path.exists():
            with about(path), checkpoint_file.blaming_damage():
                if not path.is_file():
                    raise InputError("A checkpoint must be a regular file.")
                description, arrays = checkpoint_file.read(path, lambda _: True, of_sweep=True)
                sweep = description["sweep"]
                outcomes = {int(i): _decode(own, arrays, i) for i, own in sweep["members"].items()}
                stored = Stored(Call(**sweep["call"]), outcomes)
    return placement.from_each(stored)[0] if placement.spans_hosts else stored


class Checkpointer:
    """Writes the checkpoint as members end, and now and then meanwhile."""

    def __init__(
        self,
        path: Path,
        call: Call,
        members: Sequence[Member],
        stored: Stored | None,
        placement: Placement,
    ) -> None:
        """The members are given what is `stored` of them, if that is of the same call."""
        self._path, self._call, self._members, self._placement = path, call, members, placement
        if stored:
            with about(path):
                call.check_is_same_as(stored.call)
            for i, outcome in stored.outcomes.items():
                members[i].milestone = outcome._replace(
                    nets=with_leaves(members[i].nets, outcome.nets)
                )
        if placement.is_first and not all(member.has_ended for member in members):
            remove_drafts_of(path)
            check_writable(path)
        self._written = milestones(members)
        self._encoded: dict[int, tuple[Json, Arrays]] = {}
        """Those of the outcomes in the file, as most are the same in the next."""
        self._started = self._latest = time.monotonic()
        self._spent, self._has_news = 0.0, False
        self._writing = threading.Lock()

    def after_group(self) -> None:
        self._has_news = True
        if not self._placement.spans_hosts:
            self.look(lambda: None)

    def look(self, exchange: Callable[[], None]) -> None:
        if not self._writing.acquire(blocking=False):  # Any news will wait for the next look.
            return
        try:
            if self._placement.on_any_host(self._is_due()):
                start, self._has_news = time.monotonic(), False
                exchange()
                with self._placement.together():
                    try:
                        self._write()
                    except OSError as error:  # A disk that is full for a while need not end it.
                        warn(f"The sweep goes on, but its checkpoint is out of date. {told(error)}")
                self._latest = time.monotonic()
                self._spent += self._latest - start
        finally:
            self._writing.release()

    @contextmanager
    def writing_at_end(self) -> Iterator[None]:
        """However the block ends."""
        try:
            yield
        except BaseException as error:
            try:
                with self._writing:
                    self._write()
            except Exception as failure:  # The first error matters more.
                error.add_note(f"The checkpoint could not be brought up to date. {told(failure)}")
            raise
        with self._placement.together():
            self._write()

    def _is_due(self) -> bool:
        now = time.monotonic()
        elapsed = now - self._started
        has_waited = now - self._latest >= np.clip(_SHARE_AT_RISK * elapsed, *_SECONDS_BETWEEN)
        is_affordable = self._spent <= _FREE_SECONDS + _SHARE_OF_TIME * elapsed
        return bool(is_affordable and (self._has_news or has_waited))

    def _write(self) -> None:
        if not self._placement.is_first:
            return
        outcomes = milestones(self._members)
        if all(new is old for new, old in zip(outcomes, self._written, strict=True)):
            return
        members, arrays = {}, Arrays()
        for i, outcome in enumerate(outcomes):
            if outcome:
                if outcome is not self._written[i] or i not in self._encoded:
                    self._encoded[i] = _encode(outcome, i)
                members[i], own = self._encoded[i]
                arrays |= own
        sweep = {"call": self._call._asdict(), "members": members}
        description = {"version": checkpoint_file.VERSION, "sweep": sweep}
        write_atomically(self._path, partial(checkpoint_file.write, description, arrays))
        self._written = outcomes


def _encode(outcome: Outcome, number: int) -> tuple[Json, Arrays]:
    past, curves = history.to_stored(outcome.history)
    content = {
        "nets": jax.tree.leaves(outcome.nets),
        "history": past,
        "curves": np.stack(curves),
        "updates": outcome.updates,
        "divergence": outcome.divergence,
        "pause": outcome.pause and outcome.pause._asdict(),
    }
    arrays: Arrays = {}
    return extra.encode(content, arrays, f"members/{number}"), arrays


def _decode(description: Json, arrays: Arrays, number: str) -> Outcome:
    content: PyTree = extra.decode(description, arrays, f"members/{number}")
    past = history.from_stored(content["history"], content["curves"])
    pause = content["pause"] and Pause(**content["pause"])
    return Outcome(content["nets"], past, content["updates"], content["divergence"], pause)
