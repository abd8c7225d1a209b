"""The passes as a program of their own: under the sanitizers, and for ARM under an emulator.

`make test-native` runs this file. It needs an x86 machine with Debian's cmake, clang,
g++-aarch64-linux-gnu and qemu-user.
"""

import subprocess
from functools import cache

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from helpers import ROOT, run
from kernel.stacks import (
    EDGE_CASES,
    INSTRUCTION_SETS,
    KEY_DATA,
    assert_agree,
    assert_same_bytes,
    by_flax,
    by_kernel,
    cases,
    in_order,
    rates_of,
    records_of,
)
from mlpfit.kernel.xla import Kernel

BUILDS = {
    "address": ["-DCMAKE_CXX_FLAGS=-Werror -O1 -fsanitize=address,undefined -fno-sanitize-recover"],
    "thread": ["-DCMAKE_CXX_FLAGS=-Werror -O1 -fsanitize=thread"],
    "clang": ["-DCMAKE_CXX_FLAGS=-Werror -O3", "-DCMAKE_CXX_COMPILER=clang++"],
    "arm": [
        "-DCMAKE_CXX_FLAGS=-Werror -O3 -static",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    ],
}
pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture(scope="module", params=BUILDS)
def commands(request, tmp_path_factory):
    """The ways to run one build, each lacking only its number of threads."""
    folder = tmp_path_factory.mktemp(request.param)
    run("cmake", "-S", ROOT / "tests" / "kernel" / "driver", "-B", folder, *BUILDS[request.param])
    run("cmake", "--build", folder, "--parallel", 2)
    if request.param == "arm":
        return [["qemu-aarch64", folder / "driver", "neon"]]
    return [[folder / "driver", name] for name in INSTRUCTION_SETS]


@cache
def prepare(case):
    """The driver's input, and the results of Flax and of the installed kernel."""
    params, x, by_out = case.draw()
    expected, by_out = jax.jit(by_flax, static_argnums=0)(case.layers, params, x, by_out)
    installed = by_kernel(Kernel(INSTRUCTION_SETS[0], 1), case.layers, params, x, by_out)
    records = records_of(case.layers, case.inputs)
    keeps = 1 - rates_of(case.layers, records)
    header = np.int32([len(records), case.rows]), KEY_DATA, records, keeps
    given = b"".join(array.tobytes() for array in [*header, x, by_out, *in_order(params)])
    return given, expected[:1] + expected, installed[:1] + installed


def check(commands, case):
    given, expected, installed = prepare(case)
    ends = np.cumsum([array.size for array in expected])
    assert commands
    for command in commands:
        for threads in "1", "5":
            done = subprocess.run([*command, threads], input=given, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()
            parts = np.split(np.frombuffer(done.stdout, np.float32), ends[:-1])
            found = [part.reshape(like.shape) for part, like in zip(parts, expected, strict=True)]
            assert_agree(found, expected)
            assert_same_bytes(found, installed)


@settings(max_examples=60)
@given(cases())
def test_any_stack(commands, case):
    check(commands, case)


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edges(commands, name):
    check(commands, EDGE_CASES[name])
