import gc
import itertools
import os
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["MPLBACKEND"] = "agg"
# Most of the time goes on compiling, so all workers, subprocesses and runs share what is compiled.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "xla"))
# That is left to JAX's cache, as tests change the library's constants, and count what is compiled.
os.environ["MLPFIT_CACHE"] = "off"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# XLA compiles several times as fast without LLVM's optimizer, in one piece and, while it has them,
# with its older code generators. CI sets XLA_FLAGS itself, and so tests the code that users get.
if "XLA_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
    if version("jaxlib").startswith("0.10."):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import jax
import pytest
from hypothesis import settings

from mlpfit.kernel.gathering import Numbered
from mlpfit.training import devices
from mlpfit.training.engine import Engine

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **details: (
        _compilations.append(details) if event.endswith("backend_compile_duration") else None
    )
)


@pytest.fixture
def compilations(monkeypatch):
    """Gains an entry whenever XLA compiles."""
    # Or earlier tests would decide when JAX forgets its traces, and compiles `jnp.asarray` again.
    monkeypatch.setattr("mlpfit.training.compiling._trace_numbers", itertools.count(1))
    _compilations.clear()
    return _compilations


@pytest.fixture
def nnx():
    """It uses JAX's private modules, so a new JAX can break it until Flax has caught up."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


class Call(NamedTuple):
    engine: Engine
    batches: dict
    steps: int
    members: int


def gathered(batches):
    """Where a loop would gather them by their numbers. Those of empty steps may be anything."""
    if not isinstance(batches, Numbered):
        return batches
    return jax.device_get(jax.jit(partial(jax.lax.map, batches.source.take))(batches.numbers))


@pytest.fixture
def calls(monkeypatch):
    """Gains a `Call` whenever an engine starts on some training."""
    found = []

    def spy_on_train(engine, state, chunk, *arguments, train=Engine.train, **options):
        found.append(Call(engine, chunk.lend(gathered), chunk.steps, len(chunk.rows)))
        return train(engine, state, chunk, *arguments, **options)

    def spy_on_step(engine, batch, rows, context, step=Engine.step):
        found.append(Call(engine, batch, steps=1, members=1))
        return step(engine, batch, rows, context)

    monkeypatch.setattr(Engine, "train", spy_on_train)
    monkeypatch.setattr(Engine, "step", spy_on_step)
    return found


IS_ACCELERATOR = devices.is_accelerator


def pytest_addoption(parser):
    parser.addoption(
        "--as-gpu", action="store_true", help="take the accelerator's path, whatever the device"
    )


def pytest_configure(config):
    if config.getoption("--as-gpu"):
        devices.is_accelerator = lambda device: True


def pytest_collection_finish():
    """Tracing makes many objects, and the collector would keep going through every module's."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", IS_ACCELERATOR)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def as_gpu(monkeypatch):
    """The accelerator's path: on a card if JAX has one, and otherwise on the CPU."""
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)


@pytest.fixture
def host_drives_loops(as_gpu, monkeypatch):
    """As on a GPU that cannot capture a loop."""
    monkeypatch.setattr(devices, "options_for_loops", lambda listed: None)
    monkeypatch.setattr(devices, "_shared", cache(devices.Placement))


@pytest.fixture(params=["as it is", pytest.param("as a GPU", marks=pytest.mark.slow)])
def either_path(request):
    """Run a test again on the accelerator's path."""
    if request.param == "as a GPU":
        request.getfixturevalue("as_gpu")
    elif request.config.getoption("--as-gpu"):
        pytest.skip("it would run twice on the accelerator's path")


@pytest.fixture
def saved(tmp_path):
    """Writes lines as a CSV file, and gives its path."""

    def call(*lines):
        (tmp_path / "t.csv").write_text("\n".join(lines) + "\n")
        return tmp_path / "t.csv"

    return call
