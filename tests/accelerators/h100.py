"""Devices that can be compiled for but not run on, described by the H100 SXM's figures."""

import jax
from jax.experimental import topologies

NAME = "NVIDIA H100 80GB HBM3"
_FIGURES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3_350_000_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
HAS_DRIVER = jax.__version_info__ >= (0, 11)
"""Before that, a description cannot name its driver. XLA takes it for one that is too old for loops
and branches in a graph, so only what the host drives can be counted."""
_VERSIONS = "driver_version", "runtime_version", "compile_time_toolkit_version"


def devices(count: int, cuda: str) -> list[jax.Device]:
    versions = dict.fromkeys(_VERSIONS, f'"{cuda}.0"') if HAS_DRIVER else {}
    figures = " ".join(f"{name}: {value}" for name, value in (_FIGURES | versions).items())
    description = (
        f"gpu_device_info {{ {figures} cuda_compute_capability {{ major: 9 }} }} "
        f'platform_name: "CUDA" dnn_version_info {{ major: 9 }} device_description_str: "{NAME}"'
    )
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    )
    return list(topology.devices)
