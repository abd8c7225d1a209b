"""Which devices a trainer uses, and how arrays get there."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from mlpfit.base import forks
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, Device, Mask, PyTree
from mlpfit.training import graphs

Devices: TypeAlias = Device | str | Sequence[Device] | None
"""The option `devices`: a device, a platform's name, a list of devices, or None for the default."""


@dataclass(frozen=True)
class Placement:
    """The devices that a trainer uses. Each holds the whole state, and a share of each batch."""

    devices: tuple[Device, ...]
    accelerated: bool
    """Whether to work as a GPU likes: on data that stays there, and without waiting for it."""

    @cached_property
    def loop_options(self) -> graphs.CompilerOptions | None:
        """Those with which the devices run a loop by themselves. If None, the host drives it."""
        return graphs.options_for_loops(self.devices)

    @property
    def needs_fixed_loops(self) -> bool:
        """A host that drives a loop would wait for the device at each test of a traced bound."""
        return self.loop_options is None

    @cached_property
    def local_device(self) -> Device:
        return next(d for d in self.devices if d.process_index == jax.process_index())

    @cached_property
    def local(self) -> "Placement":
        """This host's devices alone."""
        return place([d for d in self.devices if d.process_index == jax.process_index()])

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
        return (self.local_device.memory_stats() or {}).get("bytes_limit", math.inf)

    def free_bytes(self) -> int:
        stats = self.local_device.memory_stats() or {}
        return stats.get("bytes_limit", 2**32) - stats.get("bytes_in_use", 0)

    def _sharding(self, spec: PartitionSpec) -> Sharding:
        if len(self.devices) == 1:
            return make_single_device_sharding(self.devices[0])
        # The axes of `Mesh` are automatic. Those of `make_mesh` would make `x[index]` an error.
        return NamedSharding(Mesh(np.array(self.devices), ("batch",)), spec)


core_share: ContextVar[int | None] = ContextVar("core_share", default=None)
"""Set by whoever runs several trainers at once."""


def cores() -> int:
    """The CPU cores that this process may use, or this thread's share of them."""
    if share := core_share.get():
        return share
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def is_accelerator(device: Device) -> bool:
    return device.platform != "cpu"


def place(devices: Devices) -> Placement:
    forks.claim_jax()
    if devices is None:
        devices = _default_device()
    elif isinstance(devices, str):
        devices = _devices_of_platform(devices)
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


def _default_device() -> Device:
    default = jax.config.values["jax_default_device"]  # A device, a platform's name or None.
    return default if isinstance(default, jax.Device) else jax.local_devices(None, default)[0]


def _devices_of_platform(name: str) -> list[Device]:
    try:
        return jax.devices(name.lower())
    except RuntimeError:
        found = ", ".join(sorted({"cpu", jax.default_backend()}))
        raise InputError(f"devices is {quote(name)}, but JAX has only: {found}.") from None


def is_out_of_memory(error: Exception) -> bool:
    """Whether XLA says so, or the driver does, as when a full card cannot load a kernel."""
    # JAX raises some as a ValueError. An InputError is one too, and may quote any cell or label.
    may_be_from_jax = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    if not may_be_from_jax or isinstance(error, InputError):
        return False
    signs = "RESOURCE_EXHAUSTED", "Out of memory", "CUDA_ERROR_OUT_OF_MEMORY"
    return any(sign in str(error) for sign in signs)


@contextmanager
def memory_advice() -> Iterator[None]:
    """Turn a device's running out of memory into a `MemoryError` that says what to try."""
    try:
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
