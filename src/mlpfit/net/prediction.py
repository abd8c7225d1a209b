"""A net's outputs for an array: on the CPU kernel, and in NumPy wherever that gives none.

NumPy has the last word on any number that is not finite, so errors and warnings are its alone.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlpfit.base.arrays import FLOAT32, as_array, as_floats, cast
from mlpfit.base.types import AnyArray, Floats
from mlpfit.kernel import library
from mlpfit.kernel.predictor import Predictor
from mlpfit.net import graph
from mlpfit.net.affine import Scaling, scaled_inputs
from mlpfit.net.dense import Dense
from mlpfit.net.forward import Forward
from mlpfit.net.fusing import Fusion, fuse
from mlpfit.net.weights import Weights

BLOCK_ROWS = 4096
"""The most rows predicted at a time, so that memory does not grow with the data."""
_LEAST_BLOCK_ROWS = 96
_BLOCK_PRODUCTS = 2**25
"""A block of the kernel's has about so many multiplications, which pay for starting a thread."""


class _OnKernel(NamedTuple):
    """How the kernel computes a stack of layers."""

    fusion: Fusion
    predictor: Predictor
    block_rows: int


class Ways:
    """The two ways to compute a stack of layers. Nets that differ only in numbers share them."""

    def __init__(self, inputs: int, layers: Sequence[Dense]) -> None:
        self.inputs, self._layers, self.in_numpy = inputs, layers, Forward(layers)

    @cached_property
    def on_kernel(self) -> _OnKernel | None:
        fusion = fuse(graph.lower(self._layers), self.inputs, gives_logits=False)
        if fusion is None:
            return None
        weights = library.count_weights(fusion.records)
        try:
            predictor = Predictor(library.choose(weights.max()), fusion.records)
        except library.UnusedError:
            return None
        rows = np.clip(_BLOCK_PRODUCTS // weights.sum(), _LEAST_BLOCK_ROWS, BLOCK_ROWS)
        return _OnKernel(fusion, predictor, int(rows))


class Prediction:
    """The function of one net, from raw inputs."""

    __slots__ = ("_block_rows", "_ending", "_inputs", "_kernel", "_numpy", "_scaling", "_weights")

    def __init__(self, ways: Ways, weights: Sequence[Weights], scaling: Scaling | None) -> None:
        self._inputs, self._numpy = ways.inputs, ways.in_numpy
        self._weights, self._scaling = weights, scaling
        self._kernel, self._ending, self._block_rows = None, None, BLOCK_ROWS
        if ways.on_kernel:
            fusion, predictor, self._block_rows = ways.on_kernel
            self._kernel = predictor.with_weights(_in_order(weights, fusion))
            self._ending = fusion.ending

    def __call__(self, x: AnyArray, name: str) -> Floats:
        """Map `(..., in)` to the outputs. Errors call it by that `name`."""
        if x.ndim > 2 or x.size > self._block_rows * self._inputs:
            rows = as_array(x, name).reshape(-1, self._inputs)
            out = self._in_blocks(rows, name)
            return out.reshape(*x.shape[:-1], out.shape[1])
        if self._scaling is not None:
            x = scaled_inputs(as_array(x, name), self._scaling, name, None)
        elif x.dtype != FLOAT32:
            x = as_floats(x, name)
        out = self._on_kernel(x)
        return self._numpy.run(self._weights, as_floats(x, name)) if out is None else out

    def _on_kernel(self, x: Floats) -> Floats | None:
        out = self._kernel(x) if self._kernel else None
        return out if out is None or self._ending is None else self._ending.in_numpy(out)

    def _in_blocks(self, rows: AnyArray, name: str) -> Floats:
        scaling, size = self._scaling, self._block_rows
        out = np.empty((len(rows), len(self._weights[-1].bias)), FLOAT32)
        left = set(range(0, len(rows), size))

        def try_kernel(start: int) -> None:
            block = rows[start : start + size]
            with np.errstate(all="ignore"):
                found = self._on_kernel(cast(scaling(block) if scaling else block, FLOAT32))
            if found is not None:
                out[start : start + size] = found
                left.remove(start)

        if self._kernel:
            _share_out(try_kernel, sorted(left, reverse=True))
        for start in sorted(left):  # In order, so that an error is about the first faulty row.
            block, numbers = slice(start, start + size), range(start, len(rows))
            scaled = scaled_inputs(rows[block], scaling, name, numbers)
            out[block] = self._numpy.run(self._weights, scaled)
        return out


def _in_order(weights: Sequence[Weights], fusion: Fusion) -> list[Floats]:
    """The arrays as the kernel takes them."""
    arrays: list[Floats] = []
    for start in fusion.starts:
        if isinstance(start, graph.Affine):
            (kernel, bias), has_bias = weights[start.layer], start.use_bias
        else:
            (kernel, bias), has_bias = weights[start.layer].norms[start.role], start.centres
        arrays += (bias, kernel) if has_bias else (kernel,)
    return arrays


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
