"""Which devices a trainer uses, how arrays get there, and how their hosts keep in step."""

import logging
import math
import os
import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from mlpfit.base import forks
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, Device, Indices, Mask, PyTree
from mlpfit.core import settings
from mlpfit.training.compiling import CompilerOptions

Value = TypeVar("Value")
Devices: TypeAlias = Device | str | Sequence[Device] | None
"""The option `devices`: a device, a platform's name, a list of devices, or None for the default."""
_SUCCEEDED, _FAILED, _BAD_INPUT = range(3)
_ALONE = nullcontext()
_FLAG = "xla_gpu_enable_command_buffer"
CAPTURING: CompilerOptions = {
    # XLA's defaults for one card, and WHILE. As a compiler option, "+WHILE" is refused.
    _FLAG: "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE",
    # XLA would fuse a cuBLAS product with the slice that it reads, such as a step's batch. Before
    # CUDA 12.9 no graph can hold that fusion, so the whole loop would be left out of the graph.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}


@dataclass(frozen=True)
class Placement:
    """The devices that a trainer uses. Each holds the whole state, and a share of each batch."""

    devices: tuple[Device, ...]
    accelerated: bool
    """Whether to work as a GPU likes: on data that stays there, and without waiting for it."""

    @cached_property
    def loop_options(self) -> CompilerOptions | None:
        """Those with which the devices run a loop by themselves. If None, the host drives it."""
        return options_for_loops(self.devices)

    @property
    def needs_fixed_loops(self) -> bool:
        """A host that drives a loop would wait for the device at each test of a traced bound."""
        return self.loop_options is None

    @cached_property
    def local_devices(self) -> list[Device]:
        return [device for device in self.devices if device.process_index == jax.process_index()]

    @cached_property
    def spans_hosts(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

    @cached_property
    def replicated(self) -> Sharding:
        return self._sharding(PartitionSpec())

    def split(self, shape: tuple[int, ...], axis: int) -> Sharding:
        """Split along `axis`, or have every device do all the work if it does not divide."""
        if shape[axis] % len(self.devices):
            return self.replicated
        return self._sharding(PartitionSpec(*[None] * axis, "batch"))

    def put(self, array: AnyArray, sharding: Sharding | None = None) -> jax.Array:
        sharding = sharding or self.replicated
        if self.spans_hosts:  # `device_put` would first compare the hosts' copies.
            return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
        return jax.device_put(array, sharding)

    def put_tree(self, tree: PyTree) -> PyTree:
        """`put` for every leaf, which on one host is quicker in one call."""
        if self.spans_hosts:
            return jax.tree.map(self.put, tree)
        return jax.device_put(tree, self.replicated)

    def keep(self, tree: PyTree) -> PyTree:
        """For arrays that nobody will change. One CPU's compiled calls take those as they are."""
        if self.accelerated or len(self.devices) > 1:
            return self.put_tree(tree)
        for leaf in jax.tree.leaves(tree):
            if isinstance(leaf, np.ndarray):
                leaf.flags.writeable = False
        return tree

    def put_all(self, tree: PyTree) -> PyTree:
        """For arguments of many calls. An accelerator would be sent NumPy arrays again at each."""

        def placed(array: AnyArray) -> AnyArray:
            stays = self.holds(array) if isinstance(array, jax.Array) else not self.accelerated
            return array if stays else self.put(array)

        return jax.tree.map(placed, tree)

    def holds(self, array: jax.Array) -> bool:
        """Whether it lies on just these devices."""
        return array.sharding.device_set == set(self.devices)

    def put_rows(
        self, batch: dict[str, AnyArray], axis: int, *, now: bool = False
    ) -> dict[str, AnyArray]:
        """Spread a batch over the devices. For one device, the compiled call moves it faster."""
        is_for_one_device = len(self.devices) == 1
        if is_for_one_device and not now and all(type(v) is np.ndarray for v in batch.values()):
            return batch
        return {name: self.put(v, self.split(v.shape, axis)) for name, v in batch.items()}

    def local_rows(self, width: int) -> Mask:
        """Which of a batch's rows this host's devices work on, as a mask."""
        mask = np.zeros(width, bool)
        for index in self.split((width,), 0).addressable_devices_indices_map((width,)).values():
            mask[index] = True
        return mask

    def total_bytes(self) -> float:
        return (self.local_devices[0].memory_stats() or {}).get("bytes_limit", math.inf)

    def free_bytes(self) -> int:
        stats = self.local_devices[0].memory_stats() or {}
        return stats.get("bytes_limit", 2**32) - stats.get("bytes_in_use", 0)

    def _sharding(self, spec: PartitionSpec) -> Sharding:
        if len(self.devices) == 1:
            return make_single_device_sharding(self.devices[0])
        # The axes of `Mesh` are automatic. Those of `make_mesh` would make `x[index]` an error.
        return NamedSharding(Mesh(np.array(self.devices), ("batch",)), spec)

    # The rest keeps the hosts of a `jax.distributed` run in step, and does nothing on one host. A
    # host that stopped alone would leave the others waiting in their next collective operation.

    @property
    def is_first(self) -> bool:
        """Whether this is the host that logs and saves."""
        return not self.spans_hosts or jax.process_index() == 0

    def from_first(self, tree: PyTree) -> PyTree:
        """The first host's arrays."""
        return multihost_utils.broadcast_one_to_all(tree) if self.spans_hosts else tree

    def from_each(self, value: Value) -> list[Value]:
        """Every host's value, in their order. It travels as a pickle, and may be of any size."""
        content = np.frombuffer(pickle.dumps(value), np.uint8)
        sizes = [(int(high) << 30) + int(low) for high, low in _gather(divmod(len(content), 2**30))]
        padded = multihost_utils.process_allgather(np.pad(content, (0, max(sizes) - len(content))))
        return [pickle.loads(own[:size].tobytes()) for own, size in zip(padded, sizes, strict=True)]

    def on_any_host(self, flag: bool) -> bool:
        return bool(_gather(flag).any()) if self.spans_hosts else flag

    def interrupted_anywhere(self, *, here: bool) -> bool:
        """Whether this host has been interrupted. If only another has, this one is too, at once."""
        if self.on_any_host(here) and not here:
            raise KeyboardInterrupt("Another host was interrupted.")
        return here

    def require_same(self, **numbers: int) -> None:
        if self.spans_hosts:
            found = _gather([number % 2**31 for number in numbers.values()])
            for name, values in zip(numbers, found.T.tolist(), strict=True):
                if len(set(values)) > 1:
                    raise InputError(f"Every host must make the same call, but {name} is {values}.")

    def together(self) -> AbstractContextManager[None]:
        """A block of local work. If it raises on any host, it raises on all."""
        return _together() if self.spans_hosts else _ALONE


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        _gather(_BAD_INPUT if isinstance(error, InputError) else _FAILED)
        raise
    failures = _gather(_SUCCEEDED)
    if failures.any():
        kind = InputError if failures.max() == _BAD_INPUT else RuntimeError
        raise kind(
            f"Host {failures.argmax()} failed, so this one stops too. See that host's error."
        )


def _gather(numbers: int | Sequence[int]) -> Indices:
    """Every host's numbers, along a first axis."""
    return multihost_utils.process_allgather(np.asarray(numbers, np.int32))


def is_accelerator(device: Device) -> bool:
    return device.platform != "cpu"


def place(devices: Devices) -> Placement:
    forks.claim_jax()
    if devices is None:
        devices = jax.default_device.value  # A device, a platform's name or None.
        if not isinstance(devices, jax.Device):
            devices = jax.local_devices(None, devices)[0]
    elif isinstance(devices, str):
        try:
            devices = jax.devices(devices.lower())
        except RuntimeError:
            found = ", ".join(sorted({"cpu", jax.default_backend()}))
            raise InputError(f"devices is {quote(devices)}, but JAX has only: {found}.") from None
    listed = tuple(devices) if isinstance(devices, list | tuple) else (devices,)
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise InputError(
            f"devices is {quote(devices)}, but must be a JAX device, a list of them, or the name "
            "of a platform such as 'cpu' or 'gpu'."
        )
    if len(set(listed)) < len(listed) or len({device.platform for device in listed}) > 1:
        raise InputError(f"devices is {quote(devices)}, but must be distinct and of one platform.")
    hosts = {device.process_index for device in listed}
    if hosts != {jax.process_index()} and len(hosts) != jax.process_count():
        raise InputError("devices must be this host's own, or include some of every host's.")
    return _shared(listed, is_accelerator(listed[0]))


_shared = lru_cache(maxsize=64)(Placement)
"""So that trainers share a placement, and with it what its properties have cached."""


def is_out_of_memory(error: Exception) -> bool:
    """Whether XLA says so, or the driver does, as when a full card cannot load a kernel."""
    # JAX raises some as a ValueError. An InputError is one too, and may quote any cell or label.
    may_be_from_jax = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    if not may_be_from_jax or isinstance(error, InputError):
        return False
    signs = "RESOURCE_EXHAUSTED", "Out of memory", "CUDA_ERROR_OUT_OF_MEMORY"
    return any(sign in str(error) for sign in signs)


@contextmanager
def running(lock: "threading.Lock | None" = None) -> Iterator[None]:
    """A block that gives JAX work: under our settings, and with advice if memory runs out.

    A trainer's `lock` is held meanwhile, as only one call at a time may change it.
    """
    forks.claim_jax()
    if lock and not lock.acquire(blocking=False):
        raise RuntimeError("This trainer is already training. Wait for that call to end.")
    try:
        with settings.for_running():
            yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryError(
            "The device ran out of memory. Try a smaller batch_size, precision='bfloat16', or "
            "NumPy or memory-mapped data, which is streamed when it does not fit. JAX reserves 75% "
            "of a GPU: XLA_CLIENT_MEM_FRACTION=.95 gives it more, and "
            "XLA_PYTHON_CLIENT_PREALLOCATE=false lets it share the card with other programs."
        ) from error
    finally:
        if lock:
            lock.release()


def options_for_loops(devices: Sequence[Device]) -> CompilerOptions | None:
    """The options with which these devices run a loop by themselves. None if there are none.

    By default XLA makes a CUDA graph only of a loop's body. The host then launches each turn, and
    waits for the card to test any bound that is not a constant.
    """
    if devices[0].platform in ("cpu", "tpu"):
        return {}
    backend = devices[0].client.platform_version.lower()
    obstacle: str | None
    if "cuda" not in backend and "nvidia" not in backend:
        obstacle = "only CUDA has graphs with loops"
    elif len(devices) > 1:  # https://github.com/NVIDIA/nccl/issues/1986
        obstacle = "NCCL does not run inside a graph's loop"
    elif _FLAG in os.environ.get("XLA_FLAGS", ""):
        obstacle = f"XLA_FLAGS sets {_FLAG}"
    elif (obstacle := failure_of_trial(devices[0])) is None:
        return CAPTURING
    logging.getLogger("mlpfit").info("The host launches each turn of a loop, as %s.", obstacle)
    return None


@cache
def failure_of_trial(device: Device) -> str | None:
    """Run a small captured loop, and say what went wrong, if anything did."""

    def double(matrix: jax.Array, times: jax.Array) -> jax.Array:
        factor = 2 * jnp.eye(len(matrix))

        def epoch(i: jax.Array, so_far: jax.Array) -> jax.Array:  # A fit nests its loops too.
            stop = jnp.minimum(2 * i + 2, times)
            return jax.lax.fori_loop(2 * i, stop, lambda _, so_far: so_far @ factor, so_far)

        return jax.lax.fori_loop(0, (times + 1) // 2, epoch, matrix)

    # XLA makes a graph only of five kernels or more.
    def trial(matrices: list[jax.Array], times: jax.Array) -> list[jax.Array]:
        return [double(matrix, times) for matrix in matrices]

    captured = jax.jit(trial, compiler_options=CAPTURING)
    ones = jax.device_put([np.ones((size, size), np.float32) for size in (16, 32, 64)], device)
    try:
        # The graph is made in one of the first calls, and updated in those after it.
        for times in 3, 5, 0, 2:
            if any((np.asarray(found) != 2**times).any() for found in captured(ones, times)):
                return "a captured loop gave a wrong result"
    except jax.errors.JaxRuntimeError as error:
        return f"this jaxlib cannot capture one ({error})"
    return None
