"""An update draws its random bits on the kernel, and they are JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernel.stacks import INSTRUCTION_SETS, needs_kernel
from mlpfit.kernel import threefry
from mlpfit.kernel.xla import THREEFRY, Kernel
from mlpfit.training.compiling import Program

pytestmark = [needs_kernel, pytest.mark.usefixtures("on_cpu")]
KEY = np.uint32([0xFFFF_FFFF, 7])


def draws(key_data):
    key = jax.random.fold_in(jax.random.wrap_key_data(key_data), 3)
    keys = jax.random.split(key, 5)
    with jax.threefry_partitionable(False):
        in_the_old_way = jax.random.bits(key, (7,))
    return [
        *(jax.random.bits(key, shape) for shape in [(), (0,), (3,), (16,), (5, 9)]),
        jax.vmap(lambda own: jax.random.bits(own, (6,)))(keys),
        jax.lax.map(lambda own: jax.random.bits(own, (), jnp.uint8), keys),
        in_the_old_way,
    ]


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_the_bits_are_those_of_jax(name, monkeypatch):
    monkeypatch.setenv("MLPFIT_KERNEL", name)
    program = Program(draws, kernel=Kernel.choose(1, 1))
    text = program.lower(KEY)[0].as_text()
    assert THREEFRY in text
    assert "shift_left" not in text
    jax.tree.map(np.testing.assert_array_equal, program(KEY), jax.jit(draws)(KEY))
    assert THREEFRY not in jax.jit(draws).lower(KEY).as_text()


def test_a_jax_that_takes_no_rule_of_ours_uses_its_own(monkeypatch):
    lower = jax.stages.Traced.lower
    monkeypatch.setattr(jax.stages.Traced, "lower", lambda traced: lower(traced))
    lowered = threefry.lower(jax.jit(draws).trace(KEY), Kernel(INSTRUCTION_SETS[0], 1))
    assert THREEFRY not in lowered.as_text()
