"""Catching the program that a public call would run on a card, and compiling it for one.

The call is made on CPU devices that stand in for the cards, as far as its first training program.
"""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.sharding import NamedSharding

from accelerators import thunks
from mlpfit.core import settings
from mlpfit.training import devices, programs
from mlpfit.training.feed import feeds
from mlpfit.training.programs import ProgramKey, Programs


class _CaughtError(Exception):
    pass


@dataclass
class Compiled:
    """What XLA made of a program."""

    thunks: thunks.Thunk
    text: str
    """Its optimized HLO."""
    unroll: int
    members: int


def compiler_of(
    call: Callable, cards: Sequence[jax.Device], program: str, passes_trial: bool, run: int = 0
) -> Callable[..., Compiled]:
    """`call` is given the devices. `program` names one of `Programs`, or one of `feeds`.

    The program is that of the `run` with this number, and the earlier ones train on the CPU.

    Catching patches the library, but any thread may call the result, with further options of XLA's.
    """
    on_cards = devices.Placement(tuple(cards), accelerated=True)
    # Only the trial needs a card. All else that decides on capturing is the library's own.
    with mock.patch.object(
        devices, "failure_of_trial", return_value=None if passes_trial else "so"
    ):
        options = on_cards.loop_options
    kind, (arguments, static) = _catch(call, len(cards), program, run, is_fixed=options is None)

    def on_card(value):
        sharding = getattr(value, "sharding", None)
        if isinstance(sharding, NamedSharding):
            sharding = NamedSharding(on_cards.replicated.mesh, sharding.spec)
        else:
            sharding = on_cards.replicated
        return jax.ShapeDtypeStruct(np.shape(value), value.dtype, sharding=sharding)

    if hasattr(feeds, program):
        found, unroll = getattr(feeds, program), 1
    else:
        found = getattr(Programs(kind._replace(placement=on_cards)), program)
        unroll = 1 if program in ("step", "score") else kind.unroll
    members = len(jax.tree.leaves(arguments)[0]) if kind.stacked else 1
    if "sharding" in static:
        static["sharding"] = on_cards.replicated
    with settings.for_running():
        lowered, _ = found.lower(*jax.tree.map(on_card, arguments), **static)
    return partial(_compiled, lowered, unroll, members)


def _catch(call, cards: int, program: str, run: int, *, is_fixed: bool) -> tuple[ProgramKey, tuple]:
    kinds, caught = [], []

    def stop(*arguments, **static):
        caught.append((arguments, static))
        raise _CaughtError

    def programs_of(kind, scope=None):
        kinds.append(kind)
        made = Programs(kind)
        if hasattr(made, program) and len(kinds) > run:
            setattr(made, program, stop)
        return made

    gathering = {program: stop} if hasattr(feeds, program) else {"gather": feeds.gather}
    with (
        mock.patch.object(devices, "is_accelerator", return_value=True),
        mock.patch.object(devices.Placement, "free_bytes", return_value=60 * 2**30),
        mock.patch.object(devices.Placement, "needs_fixed_loops", is_fixed),
        mock.patch.multiple(programs, _shared=programs_of, Programs=programs_of),
        mock.patch.multiple(feeds, **gathering),
        suppress(_CaughtError),
    ):
        call(jax.devices("cpu")[:cards])
    return kinds[-1], caught[0]


def _compiled(lowered: jax.stages.Lowered, unroll: int, members: int, **options) -> Compiled:
    with tempfile.TemporaryDirectory() as folder:
        text = lowered.compile({"xla_dump_to": folder, **options}).as_text()
        # There is a second dump, with a longer name, if XLA has made any graph.
        *_, dump = sorted(Path(folder).glob("*.thunk_sequence*.txt"))
        return Compiled(thunks.parse(dump.read_text()), text, unroll, members)
