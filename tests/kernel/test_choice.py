"""Which kernel a trainer gets, and what becomes of it when there is none."""

import logging
import platform
from pathlib import Path

import jax
import pytest

import mlpfit
import mlpfit.kernel
from helpers import regression
from kernel.stacks import INSTRUCTION_SETS, needs_kernel
from mlpfit import InputError, Trainer
from mlpfit.kernel import library

pytestmark = pytest.mark.usefixtures("on_cpu")
NET = mlpfit.init([3, 5, 1], seed=0)


@needs_kernel
@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_the_default_is_the_widest_that_the_processor_has(monkeypatch):
    monkeypatch.delenv("MLPFIT_KERNEL", raising=False)
    flags = Path("/proc/cpuinfo").read_text().split()
    widest = "avx512" if "avx512f" in flags else "avx2" if "avx2" in flags else "neon"
    assert Trainer(NET).kernel == widest


@pytest.mark.parametrize("name", [*INSTRUCTION_SETS, "xla"])
def test_the_variable_picks_one(name, monkeypatch):
    monkeypatch.setenv("MLPFIT_KERNEL", f"{name.upper()} ")
    assert Trainer(NET).kernel == name


@needs_kernel
def test_a_very_wide_net_is_left_to_xla_unless_a_kernel_is_named(monkeypatch, caplog):
    monkeypatch.delenv("MLPFIT_KERNEL", raising=False)
    wide = mlpfit.init([1024, 1024], seed=0)
    with caplog.at_level(logging.INFO, "mlpfit"):
        assert Trainer(wide).kernel == "xla"
    assert "1,048,576 weights" in caplog.text
    monkeypatch.setenv("MLPFIT_KERNEL", INSTRUCTION_SETS[-1])
    assert Trainer(wide).kernel == INSTRUCTION_SETS[-1]


def test_a_misspelt_name_is_refused(monkeypatch):
    monkeypatch.setenv("MLPFIT_KERNEL", "avx521")
    with pytest.raises(InputError, match=r"MLPFIT_KERNEL.*avx512"):
        Trainer(NET)


@needs_kernel
def test_one_that_the_machine_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("MLPFIT_KERNEL", "avx2" if "neon" in INSTRUCTION_SETS else "neon")
    with pytest.raises(InputError, match=f"has only {INSTRUCTION_SETS[0]}"):
        Trainer(NET)


def leave_unbuilt(monkeypatch, folder):
    monkeypatch.setattr(mlpfit.kernel, "__path__", [str(folder)])


def damage(monkeypatch, folder):
    (folder / "libmlpfit_kernel.so").write_text("For another machine.")
    leave_unbuilt(monkeypatch, folder)


def refuse(monkeypatch, folder):
    def register(*arguments, **options):
        raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT: incompatible API version")

    monkeypatch.setattr(jax.ffi, "register_ffi_target", register)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (leave_unbuilt, "compiler"),
        (damage, "does not load"),
        pytest.param(refuse, "jaxlib refuses", marks=needs_kernel),
    ],
)
def test_without_the_library_xla_trains_and_the_reason_is_told(
    spoil, reason, monkeypatch, tmp_path, caplog
):
    monkeypatch.delenv("MLPFIT_KERNEL", raising=False)
    monkeypatch.setattr(library, "load_once", library.load_once.__wrapped__)
    spoil(monkeypatch, tmp_path)
    with caplog.at_level(logging.INFO, "mlpfit"):
        trainer = Trainer(NET)
    losses = trainer.fit(*regression(), epochs=2)["loss"]
    assert losses[1] < losses[0]
    assert trainer.kernel == "xla"
    assert reason in caplog.text

    monkeypatch.setenv("MLPFIT_KERNEL", "avx2")
    with pytest.raises(InputError, match=reason):
        Trainer(NET)
