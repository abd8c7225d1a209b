"""What docs/cpu-kernel.md says of how the kernel is built."""

import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import mlpfit.kernel
from helpers import ROOT
from kernel.stacks import INSTRUCTION_SETS, needs_kernel
from mlpfit.core import loops, on_kernel, update
from mlpfit.core.rule import UpdateRule
from mlpfit.kernel.xla import Kernel

NATIVE = ROOT / "src" / "mlpfit" / "kernel" / "native"


def test_it_is_built_against_the_oldest_supported_jaxlib():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    (oldest,) = (d for d in project["project"]["dependencies"] if d.startswith("jax>="))
    pinned = [requirement.split(";")[0] for requirement in project["build-system"]["requires"]]
    assert oldest.replace("jax>=", "jaxlib==") in pinned


def test_only_the_handlers_know_of_xla():
    sources = [*NATIVE.rglob("*.cc"), *NATIVE.rglob("*.h")]
    assert [path.name for path in sources if "xla/" in path.read_text("utf-8")] == ["handlers.cc"]


@needs_kernel
def test_the_library_has_no_way_to_start_a_thread():
    (library,) = (path for folder in mlpfit.kernel.__path__ for path in Path(folder).glob("*.so"))
    content = library.read_bytes()
    assert b"nanosleep" in content  # The names of the functions that it calls can be read.
    assert b"pthread_create" not in content
    assert b"_M_start_thread" not in content  # What libstdc++ calls for a std::thread.


@needs_kernel
@pytest.mark.parametrize(("width", "matrices"), [(5, []), (200, [(3, 200), (200, 200), (200, 1)])])
def test_a_small_net_stays_one_vector_from_step_to_step(width, matrices):
    rule = UpdateRule.of({"optimizer": "sgd", "lr": 0.1})
    rule = replace(rule, stays_flat=True)
    state = update.start(rule, mlpfit.init([3, width, width, 1]).to_flax(), np.uint32([1, 2]))
    batches = {"x": np.ones((2, 8, 3), np.float32), "y": np.ones((2, 8), np.float32)}
    train = partial(loops.train, rule, loop=loops.Loop())
    with on_kernel.using(Kernel(INSTRUCTION_SETS[0], threads=1)):
        steps = jax.make_jaxpr(train)(state, batches, np.int32([8, 8]), None).eqns
    (loop,) = (step for step in steps if step.primitive.name == "while")
    assert [value.aval.shape for value in loop.outvars if value.aval.ndim == 2] == matrices
