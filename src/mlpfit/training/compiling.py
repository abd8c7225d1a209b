"""Compiled code that is shared by what it computes, and of which only so much is kept.

`jax.jit` finds code by the identity of a function, so it misses a change in the values that the
function reads. It also keeps the code of every shape. On a CPU each of those holds dozens of memory
maps, and Linux ends a process that has 65,530.

Code is looked for in this process, then in the folder of `cache.py`, and only then compiled. Both
know it by its text. Where no caller's function goes into a text, the folder also tells which text a
call would give, so that a later process does not even trace it.
"""

import hashlib
import io
import logging
import pickle
import random
import re
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakSet

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import NamedSharding, Sharding

from mlpfit.base.types import AnyArray, PyTree, TreeStructure
from mlpfit.kernel import threefry
from mlpfit.kernel.xla import Kernel, makes_pass
from mlpfit.training import cache

Result = TypeVar("Result")
CompilerOptions = dict[str, Any]
MAX_SHAPES = 32
"""The most sets of argument shapes for which one program keeps its code."""
MAX_SPARE = 32
"""The most compiled programs that are kept when nothing is left to call them, for a later one."""
MAX_LINES = 100_000
"""The most code that a process keeps, in lines of StableHLO. Its memory maps grow with those."""
MAX_TRACES = 128
"""How many programs are traced before JAX is made to forget its traces."""
_CHARACTERS_A_LINE = 4096
"""A large constant stands in one line, but counts as many for the memory that it takes."""
_clock = count()
_trace_numbers = count(1)
_chance = random.Random(0)
_FOREIGN_CALL = re.compile(r"custom_call @(?!mlpfit_|Sharding)")
"""JAX may set up what such a call needs, such as LAPACK, only as it lowers one."""
_events: ContextVar[list[str] | None] = ContextVar("events", default=None)
"""What JAX tells of the compile that is under way in this thread."""


class _Text(NamedTuple):
    """What is kept of a program's StableHLO."""

    digest: bytes | None
    """None if the text does not say all that the program does."""
    lines: int
    result_structure: TreeStructure


@dataclass(eq=False)
class _Code:
    """What XLA makes of one text. `compiled` is None before that, and once it has been dropped."""

    key: Hashable
    lines: int
    compiled: jax.stages.Compiled | None = None
    last_used: int = 0
    callers: WeakSet[object] = field(default_factory=WeakSet)
    compiling: threading.Lock = field(default_factory=threading.Lock)


_kept: dict[Hashable, _Code] = {}
_keeping = threading.RLock()


class Program(Generic[Result]):
    """A jitted function of trees of arrays. Any keywords that it is given are compiled in.

    Each `Program` traces its function for itself, and compiles only a text that is new.
    """

    def __init__(
        self,
        function: Callable[..., Result],
        *,
        sharding: Sharding | None = None,
        kernel: Kernel | None = None,
        draws: bool = True,
        tuning: CompilerOptions | None = None,
        loop_options: CompilerOptions | None = None,
        scope: Hashable = None,
        signature: object = None,
        annotate: Callable[[str, Result], Result] | None = None,
    ) -> None:
        """`sharding` is that of the results. JAX reuses no trace from outside a `scope`.

        The `kernel` is the one that the function's models take, and its random bits if it `draws`.

        `tuning` has options of XLA's that only gain speed, and are left out if it lacks one.

        The `loop_options` are those that capture loops. They are dropped if XLA then fails, as
        their trial is small, and a real program may hold something that no graph can.

        A `signature` is plain data that decides, with the arguments, all that the function does.

        `annotate` is given each text that is lowered, and may change the result's static parts.
        """
        self._function, self._sharding, self._scope = function, sharding, scope
        self._kernel, self._tuning, self._loop_options = kernel, tuning or {}, loop_options or {}
        self._lone_device = sharding if sharding and sharding.num_devices == 1 else None
        self._draws, self._signature, self._annotate = draws, signature, annotate
        self._by_shapes: dict[Hashable, tuple[_Code, TreeStructure]] = {}
        """The code for each set of argument shapes, and the structure of its result."""
        self._calling = threading.RLock()

    def __call__(self, *arguments: PyTree, **static: Hashable) -> Result:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._function(*jax.tree.map(jnp.asarray, arguments), **static)
        with self._calling:
            try:
                return self._call(arguments, static)
            except jax.errors.JaxRuntimeError as error:
                if not self._loop_options:
                    raise
                reason = str(error)
            before = self._loop_options, self._by_shapes
            self._loop_options, self._by_shapes = {}, {}
            try:
                result = self._call(arguments, static)
            except BaseException:  # So the options were not to blame.
                self._loop_options, self._by_shapes = before
                raise
        logging.getLogger("mlpfit").warning(
            "The host launches each turn of a loop, as capturing it failed: %s", reason
        )
        return result

    def _call(self, arguments: tuple[PyTree, ...], static: dict[str, Hashable]) -> Result:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = structure, *map(self._outline, leaves), *static.items()
        code, result_structure = self._by_shapes.get(shapes, (None, None))
        compiled = code.compiled if code else None
        if code is None or compiled is None:
            is_new = code is None
            code, compiled, result_structure = self._find(arguments, static)
            if is_new and len(self._by_shapes) >= MAX_SHAPES:
                # Not the oldest, or a cycle through one shape too many would always compile.
                _drop(self._by_shapes.pop(_chance.choice(list(self._by_shapes)))[0])
            self._by_shapes[shapes] = code, result_structure
        code.last_used = next(_clock)
        return jax.tree.unflatten(result_structure, compiled(*leaves))

    def _find(
        self, arguments: tuple[PyTree, ...], static: dict[str, Hashable]
    ) -> tuple[_Code, jax.stages.Compiled, TreeStructure]:
        leaves, structure = jax.tree.flatten(arguments)
        options = self._tuning | self._loop_options
        settings = self._sharding, *options.items(), *map(self._outline, leaves)
        call = None
        if self._signature is not None and cache.is_on():
            with cache.costing_only_time("read"):
                call = _pickled(cache.SOURCES, self._signature, structure, static, _spelt(settings))
        if call and (known := cache.read(call)):
            code = _code_for(known, settings, caller=self)
            if compiled := _compiled(code):
                return code, compiled, known.result_structure

        lowered, result_structure = self.lower(*arguments, **static)
        text = lowered.as_text()
        if self._annotate:
            blank = result_structure.unflatten(range(result_structure.num_leaves))
            result_structure = jax.tree.structure(self._annotate(text, blank))
        digest = hashlib.sha256(text.encode()).digest() if _is_whole(text, len(leaves)) else None
        known = _Text(digest, text.count("\n") + len(text) // _CHARACTERS_A_LINE, result_structure)
        code = _code_for(known, settings, caller=self)
        compiled = _compiled(code, partial(self._compile, lowered))
        assert compiled
        # Where the kernel has been passed over, it is tracing that logs the reason.
        has_reason = self._kernel and not makes_pass(text)
        if call and digest and not has_reason and not _FOREIGN_CALL.search(text):
            cache.write(call, known)
        return code, compiled, result_structure

    def _compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        if self._tuning:
            with suppress(jax.errors.JaxRuntimeError):  # Any other cause will be raised below.
                return lowered.compile(self._tuning)
        return lowered.compile()

    def again(self, *arguments: PyTree) -> Callable[..., Result | None]:
        """A quicker way to call it, with the leaves of arguments just like these, which it has had.

        That gives None whenever the ordinary way is needed.
        """
        leaves, structure = jax.tree.flatten(arguments)
        found = self._by_shapes.get((structure, *map(self._outline, leaves)))
        if found is None:
            return lambda *_: None
        code, result_structure = found

        def call(*leaves: AnyArray) -> Result | None:
            compiled = code.compiled
            if compiled is None or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
                return None
            code.last_used = next(_clock)
            return result_structure.unflatten(compiled(*leaves))

        return call

    def lower(
        self, *arguments: PyTree, **static: Hashable
    ) -> tuple[jax.stages.Lowered, TreeStructure]:
        """The function from the arguments' leaves to the result's, and the result's structure."""
        if next(_trace_numbers) % MAX_TRACES == 0:
            _forget_traces()
        leaves, structure = jax.tree.flatten(arguments)

        def flat(*leaves: jax.Array) -> list[jax.Array]:
            result = self._function(*jax.tree.unflatten(structure, leaves), **static)
            result_structures.append(jax.tree.structure(result))
            return jax.tree.leaves(result)

        flat.__name__ = self._function.__name__
        # Unused arguments stay, or two texts could be equal though they read different ones.
        jitted = jax.jit(
            flat,
            out_shardings=self._sharding,
            keep_unused=True,
            compiler_options=self._loop_options,
        )
        result_structures: list[TreeStructure] = []
        traces: list[jax.stages.Traced] = []
        # JAX also remembers the functions that this one gives to `jit`, `scan` and their like, with
        # the values that they read then. But it tells traces apart by the names of their axes.
        axes = [(self._scope, 1)] if self._scope else []
        jax.make_jaxpr(lambda: traces.append(jitted.trace(*leaves)), axis_env=axes)()
        if self._kernel and self._draws:
            return threefry.lower(traces[0], self._kernel), result_structures[0]
        return traces[0].lower(), result_structures[0]

    def _outline(self, array: AnyArray) -> Hashable:
        """The same code takes an array from the host, and from the one device that it runs on."""
        if isinstance(array, np.ndarray | np.generic) or array.sharding == self._lone_device:
            return array.shape, array.dtype
        return array.shape, array.dtype, array.sharding


def _forget_traces() -> None:
    """JAX keeps a trace of `jnp.add` and its like for each scope and shape, and sets no limit."""
    try:
        # The first half of `jax.clear_caches`, which leaves the caller's jitted functions compiled.
        from jax._src.util import clear_all_caches
    except ImportError:
        jax.clear_caches()
    else:
        clear_all_caches()


def _is_whole(text: str, arguments: int) -> bool:
    """Whether the text of a function of so many arrays says all that it does.

    It does not have a callback's function. Nor does it have a large constant, if JAX passes that as
    a further argument, as newer versions do.
    """
    parameters = text.partition("@main(")[2].partition("\n")[0]
    return "callback" not in text and f"%arg{arguments}:" not in parameters


def _spelt(value: object) -> str:
    """A sharding, a plain value or a tuple of those, as any process would put it."""
    if type(value) is tuple:
        return f"({', '.join(map(_spelt, value))})"
    return repr((value, value.mesh.device_ids.tolist()) if type(value) is NamedSharding else value)


def _pickled(*values: object) -> bytes:
    """Unlike their `repr`, this leaves nothing out."""
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.fast = True  # Or the bytes would depend on which equal parts are the same object.
    pickler.dump(values)
    return file.getvalue()


def _code_for(text: _Text, settings: Hashable, caller: object) -> _Code:
    """`settings` are all that the code depends on, beside the text and the process."""
    key = (text.digest, settings) if text.digest else object()
    with _keeping:
        code = _kept.setdefault(key, _Code(key, text.lines))
        code.last_used = next(_clock)
        code.callers.add(caller)
        spare = [each for each in _kept.values() if not each.callers]
        for each in sorted(spare, key=lambda each: -each.last_used)[MAX_SPARE:]:
            _drop(each)
        while len(_kept) > 1 and sum(each.lines for each in _kept.values()) > MAX_LINES:
            _drop(min(_kept.values(), key=lambda each: each.last_used))
    return code


def _compiled(
    code: _Code, make: Callable[[], jax.stages.Compiled] | None = None
) -> jax.stages.Compiled | None:
    """From memory, from the cache, or else from `make` if that is given."""
    key = _spelt(code.key).encode() if isinstance(code.key, tuple) and cache.is_on() else None
    with code.compiling:
        compiled = code.compiled or (_load(key) if key else None)
        if make and not compiled:
            events: list[str] = []
            _events.set(events)
            compiled = make()
            _events.set(None)
            if key and _is_fresh(events):
                _store(key, compiled)
        with _keeping:
            if _kept.get(code.key) is code:  # Another thread may have dropped it meanwhile.
                code.compiled = compiled
    return compiled


def _load(key: bytes) -> jax.stages.Compiled | None:
    if stored := cache.read(key):
        with cache.costing_only_time("read"):
            platform, numbers, (code, takes, gives) = stored
            by_number = {device.id: device for device in jax.devices(platform)}
            devices = [by_number[number] for number in numbers]
            return serialize_executable.deserialize_and_load(code, takes, gives, platform, devices)
    return None


def _store(key: bytes, compiled: jax.stages.Compiled) -> None:
    with cache.costing_only_time("written"):
        executable: Any = compiled.runtime_executable()
        devices = executable.local_devices()
        numbers = [device.id for device in devices]
        cache.write(key, (devices[0].platform, numbers, serialize_executable.serialize(compiled)))


def _is_fresh(events: list[str]) -> bool:
    """Whether code is known not to be from a cache of JAX's own, which a caller may have turned on.

    XLA would store such code without its kernels, and fail only as it ran that.
    """
    settings = jax.config.values
    is_on = settings["jax_compilation_cache_dir"] and settings["jax_enable_compilation_cache"]
    would_tell = not is_on or "/jax/compilation_cache/compile_requests_use_cache" in events
    return would_tell and "/jax/compilation_cache/cache_hits" not in events


def _note_event(event: str, **_: object) -> None:
    if (events := _events.get()) is not None:
        events.append(event)


jax.monitoring.register_event_listener(_note_event)


def _drop(code: _Code) -> None:
    with _keeping:
        code.compiled = None
        if _kept.get(code.key) is code:
            del _kept[code.key]
