"""When a GPU is asked to run its loops by itself."""

import logging
import os
from types import SimpleNamespace

import jax
import pytest

from mlpfit.training import devices


def card(backend, platform="gpu"):
    return SimpleNamespace(platform=platform, client=SimpleNamespace(platform_version=backend))


CUDA, ROCM = card("PJRT C API\ncuda 13000"), card("PJRT C API\nrocm 70100")


@pytest.mark.parametrize(
    ("cards", "flags", "failure", "reason"),
    [
        ([CUDA], "", None, None),
        ([ROCM], "", None, "only CUDA"),
        ([CUDA, CUDA], "", None, "NCCL"),
        ([CUDA], "--xla_gpu_enable_command_buffer=FUSION", None, "XLA_FLAGS"),
        ([CUDA], "", "it broke", "it broke"),
    ],
)
def test_a_loop_is_captured_unless_there_is_a_reason(
    cards, flags, failure, reason, monkeypatch, caplog
):
    monkeypatch.setenv("XLA_FLAGS", flags)
    monkeypatch.setattr(devices, "failure_of_trial", lambda device: failure)
    with caplog.at_level(logging.INFO, "mlpfit"):
        options = devices.options_for_loops(cards)
    if reason is None:
        assert "WHILE" in options["xla_gpu_enable_command_buffer"]
    else:
        assert options is None
        assert reason in caplog.text


def test_a_tpu_needs_no_option():
    assert devices.options_for_loops([card("", "tpu")] * 4) == {}


def trial():
    if "xla_gpu_enable_command_buffer" in os.environ["XLA_FLAGS"]:
        pytest.skip("graphs are turned off, perhaps because the trial hangs on this card")
    return devices.failure_of_trial.__wrapped__(jax.devices()[0])


def test_the_trial_passes_here():
    assert trial() is None


def test_the_trial_finds_an_unknown_option_and_a_loop_that_ignores_its_bound(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(devices, "CAPTURING", {"xla_gpu_enable_command_buffer": "NO_SUCH_COMMAND"})
        assert "cannot capture" in trial()
        patch.setattr(devices, "CAPTURING", {"xla_gpu_no_such_option": False})
        assert "cannot capture" in trial()
    loop = jax.lax.fori_loop
    monkeypatch.setattr(jax.lax, "fori_loop", lambda start, _, *rest: loop(start, 3, *rest))
    assert "wrong result" in trial()
