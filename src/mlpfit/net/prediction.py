"""A net's outputs for an array: on the CPU kernel, and in NumPy wherever that gives none.

NumPy has the last word on any number that is not finite, so errors and warnings are its alone.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mlpfit.base.arrays import FLOAT32, as_array, as_floats, cast
from mlpfit.base.types import AnyArray, Floats
from mlpfit.kernel import library
from mlpfit.kernel.predictor import Function, Predictor
from mlpfit.net import graph
from mlpfit.net.affine import Scaling, scaled_inputs
from mlpfit.net.dense import Dense
from mlpfit.net.flax_params import Places, Uncut, to_params
from mlpfit.net.forward import Forward
from mlpfit.net.fusing import Fusion, fuse
from mlpfit.net.weights import Weights

BLOCK_ROWS = 4096
"""The most rows predicted at a time, so that memory does not grow with the data."""
_LEAST_BLOCK_ROWS = 96
_BLOCK_PRODUCTS = 2**25
"""A block of the kernel's has about so many multiplications, which pay for starting a thread."""
_Weights = tuple[Weights, ...] | Uncut


class Ways:
    """The two ways to compute a stack of layers. Nets that differ only in numbers share them."""

    def __init__(self, inputs: int, layers: Sequence[Dense]) -> None:
        self.inputs, self.layers, self.in_numpy = inputs, layers, Forward(layers)
        self._found: list[_OnKernel | None] = []

    def on_kernel(self) -> "_OnKernel | None":
        # In Python 3.11, a fork could inherit the lock of a `cached_property` as held.
        if not self._found:
            self._found.append(self._fused())
        return self._found[0]

    def _fused(self) -> "_OnKernel | None":
        fusion = fuse(graph.lower(self.layers), self.inputs, gives_logits=False)
        if fusion is None:
            return None
        weights = library.count_weights(fusion.records)
        rows = int(np.clip(_BLOCK_PRODUCTS // weights.sum(), _LEAST_BLOCK_ROWS, BLOCK_ROWS))
        try:
            return _OnKernel(fusion, Predictor(library.choose(weights.max()), fusion.records, rows))
        except library.UnusedError:
            return None


@dataclass(frozen=True, eq=False)
class _OnKernel:
    """How the kernel computes a stack of layers."""

    fusion: Fusion
    predictor: Predictor

    def with_weights(self, layers: Sequence[Dense], weights: _Weights) -> Function:
        if isinstance(weights, Uncut) and len(weights.vectors) == 1:
            (vector,) = weights.vectors.values()
            return self.predictor.with_vector(vector, _plan_for(self, weights.places))
        params = to_params(layers, _cut(weights))
        return self.predictor.with_arrays([params[own][name] for own, name in self.fusion.shapes])


@lru_cache(maxsize=256)
def _plan_for(on_kernel: _OnKernel, places: Places) -> bytes:
    starts = [FLOAT32.itemsize * places.each[key][1] for key in on_kernel.fusion.shapes]
    return on_kernel.predictor.plan(starts)


def _cut(weights: _Weights) -> tuple[Weights, ...]:
    return weights.cut() if isinstance(weights, Uncut) else weights


def _never(x: AnyArray) -> None:
    return None


class Prediction:
    """The function of one net, from raw inputs."""

    def __init__(self, ways: Ways, weights: _Weights, scaling: Scaling | None) -> None:
        self._ways, self._weights, self._scaling = ways, weights, scaling
        self._kernel: Function = _never
        self._ending, self._block_rows = None, BLOCK_ROWS
        if own := ways.on_kernel():
            self._kernel = own.with_weights(ways.layers, weights)
            self._ending, self._block_rows = own.fusion.ending, own.predictor.block_rows
        self.directly = _never if scaling or self._ending else self._kernel
        """A short cut for the arrays that need nothing but the kernel. It gives None for others."""

    def __call__(self, x: AnyArray, name: str) -> Floats:
        """Map `(..., in)` to the outputs. Errors call it by that `name`."""
        inputs = self._ways.inputs
        if x.ndim > 2 or x.size > self._block_rows * inputs:
            found = self._in_blocks(as_array(x, name).reshape(-1, inputs), name)
            return found.reshape(*x.shape[:-1], found.shape[1])
        if self._scaling is not None:
            x = scaled_inputs(as_array(x, name), self._scaling, name, None)
        elif x.dtype != FLOAT32:
            x = as_floats(x, name)
        out = self._on_kernel(x)
        return self._in_numpy(as_floats(x, name)) if out is None else out

    def _in_numpy(self, x: Floats) -> Floats:
        weights = self._weights = _cut(self._weights)
        return self._ways.in_numpy.run(weights, x)

    def _on_kernel(self, x: Floats) -> Floats | None:
        out = self._kernel(x)
        return out if out is None or self._ending is None else self._ending.in_numpy(out)

    def _in_blocks(self, rows: AnyArray, name: str) -> Floats:
        scaling, size = self._scaling, self._block_rows
        out = np.empty((len(rows), self._ways.layers[-1].units), FLOAT32)
        left = set(range(0, len(rows), size))

        def try_kernel(start: int) -> None:
            block = rows[start : start + size]
            with np.errstate(all="ignore"):
                found = self._on_kernel(cast(scaling(block) if scaling else block, FLOAT32))
            if found is not None:
                out[start : start + size] = found
                left.remove(start)

        if self._kernel is not _never:
            _share_out(try_kernel, sorted(left, reverse=True))
        for start in sorted(left):  # In order, so that an error is about the first faulty row.
            block, numbers = slice(start, start + size), range(start, len(rows))
            out[block] = self._in_numpy(scaled_inputs(rows[block], scaling, name, numbers))
        return out


def _share_out(work: Callable[[int], None], tasks: list[int]) -> None:
    """Empty the list from its end, with the help of threads that do not outlive this call."""

    def take_tasks() -> None:
        while True:
            try:
                task = tasks.pop()
            except IndexError:
                return
            work(task)

    helpers = []
    try:
        with suppress(RuntimeError):  # There may be no thread to be had, as when Python exits.
            for _ in range(min(library.cores(), len(tasks)) - 1):
                helper = threading.Thread(target=take_tasks)
                helper.start()
                helpers.append(helper)
        take_tasks()
    finally:
        tasks.clear()
        for helper in helpers:
            helper.join()
