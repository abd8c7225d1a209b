"""Compiled code outlasts its process, is never stale, and costs only time when it is unusable."""

import errno
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import mlpfit
from helpers import close, numbers, python, regression, sgd_by_hand
from mlpfit import Dense, Trainer
from mlpfit.training import cache, compiling, programs

X, Y = regression(16)
NET = mlpfit.init([3, 5, 1], seed=0)
TABLE = []


@contextmanager
def jaxs_cache_in(folder):
    before = jax.config.jax_compilation_cache_dir
    try:
        compilation_cache.reset_cache()
        jax.config.update("jax_compilation_cache_dir", folder)
        yield
    finally:
        compilation_cache.reset_cache()
        jax.config.update("jax_compilation_cache_dir", before)


@pytest.fixture
def folder(tmp_path, monkeypatch, on_cpu):
    monkeypatch.setenv("MLPFIT_CACHE", str(tmp_path / "cache"))
    with jaxs_cache_in(None):
        yield tmp_path / "cache"


@pytest.fixture
def afresh(folder, monkeypatch, compilations):
    """Calls a function with nothing in memory, and gives its result and whether it compiled."""
    monkeypatch.setattr(programs, "_shared", programs.Programs)

    def call(function, *arguments, **options):
        monkeypatch.setattr(compiling, "_kept", {})
        compilations.clear()
        return function(*arguments, **options), bool(compilations)

    return call


def step(**options):
    trainer = Trainer(NET, optimizer="sgd", lr=0.1, **options)
    trainer.step(X, Y)
    close(numbers(trainer.net), sgd_by_hand(NET, [(X, Y)], 0.1))


def times(factor=2.0):
    """The smallest of programs. The factor is compiled in."""
    sharding = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    assert compiling.Program(lambda x: factor * x, sharding=sharding)(np.float32(3)) == 3 * factor


def test_a_later_trainer_neither_compiles_nor_lowers(afresh, monkeypatch):
    assert afresh(step)[1]
    monkeypatch.setattr(compiling.Program, "lower", None)
    assert not afresh(step)[1]


def test_it_compiles_again_if_only_the_code_is_gone(afresh, folder):
    afresh(step)
    max(folder.iterdir(), key=lambda path: path.stat().st_size).unlink()
    assert [afresh(step)[1] for _ in range(2)] == [True, False]


def looking_up(y, predicted):
    """It can be pickled, and by a name that stays the same."""
    return jnp.asarray(TABLE[0])[y[:, 0].astype(int)] + 0 * predicted[:, 0]


@pytest.mark.parametrize("length", [5, 5000])
def test_a_callers_function_is_read_as_it_is_now(length, afresh):
    def loss():
        return Trainer(NET, loss=looking_up).step(X[:1], [length // 2]).loss

    TABLE[:] = [np.zeros(length, np.float32)]
    losses, compiled = zip(*[afresh(loss) for TABLE[0][length // 2] in (2, 3, 2)], strict=True)
    assert losses == (2, 3, 2)
    assert length > 5 or compiled == (True, True, False)  # A newer JAX keeps a long one apart.


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"loss": {"name": "huber", "delta": 0.1}}, {"loss": {"name": "huber", "delta": 0.2}}),
        ({"optimizer": {"name": "adam", "beta1": 0.5}}, {"optimizer": {"name": "adam"}}),
        ({"last": {"name": "leaky_relu", "alpha": 0.1}}, {"last": "leaky_relu"}),
    ],
    ids=str,
)
def test_options_that_are_compiled_in_have_code_of_their_own(first, second, afresh, monkeypatch):
    def weights(last="linear", **options):
        trainer = Trainer(mlpfit.init([3, 5, Dense(1, last)], seed=0), lr=0.1, **options)
        trainer.step(X, Y), trainer.step(X, -Y)
        return numbers(trainer.net).tobytes()

    other, (found, _) = afresh(weights, **first)[0], afresh(weights, **second)
    monkeypatch.setenv("MLPFIT_CACHE", "off")
    assert found == afresh(weights, **second)[0] != other


def test_a_program_with_a_callback_is_not_kept(afresh, folder):
    def objective(weight, batch, context, key):
        jax.debug.callback(lambda _: None, weight)
        return weight

    afresh(Trainer(1.0, objective=objective).step, {"x": X})
    assert not list(folder.glob("*"))


@pytest.mark.parametrize("change", ["mlpfit", "jax", "jaxlib", "processor", "flags", "setting"])
def test_code_is_not_taken_from_other_surroundings(change, afresh, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "_machine", cache._machine.__wrapped__)  # noqa: SLF001
    monkeypatch.setattr(cache, "_PROCESSORS", tmp_path / "cpuinfo")
    (tmp_path / "cpuinfo").write_text("cpu MHz: 1\nflags: sse avx512f\n\n")
    afresh(times)
    (tmp_path / "cpuinfo").write_text("cpu MHz: 2\nflags: sse avx512f\n\n")
    assert not afresh(times)[1]
    if change == "processor":
        (tmp_path / "cpuinfo").write_text("cpu MHz: 2\nflags: sse\n\n")
    elif change == "flags":
        monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=AVX2")
    elif change != "setting":
        monkeypatch.setattr(f"{change}.__version__", "99.0.0")
    with jax.enable_checks(change == "setting"):
        assert afresh(times)[1]


def test_an_edited_library_is_traced_again(afresh, monkeypatch, tmp_path):
    (tmp_path / "edited").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    for source, factor in ("1", 1), ("2.0", 2):
        (tmp_path / "edited" / "__init__.py").write_text(source)
        monkeypatch.setattr(cache, "SOURCES", cache._stamp_of("edited"))  # noqa: SLF001
        program = compiling.Program(lambda x: factor * x, signature="times")  # noqa: B023
        assert afresh(program, np.float32(3))[0] == 3 * factor


def test_a_library_that_was_loaded_before_its_upgrade_has_another_stamp(monkeypatch):
    now = cache._stamp_of("optax")  # noqa: SLF001
    monkeypatch.setattr("optax.__version__", "0.0.1")
    assert cache._stamp_of("optax") != now  # noqa: SLF001


@pytest.mark.slow
def test_flags_that_are_set_too_late_do_not_count_as_set(tmp_path):
    code = """
        import os, sys, jax
        from mlpfit.training import cache
        if sys.argv[1] == "late":
            jax.jit(abs)(1)
        os.environ["XLA_FLAGS"] = "--xla_cpu_enable_fast_math=true"
        print(cache.read(b"key"))
        cache.write(b"key", sys.argv[1])
    """
    env = os.environ | {"MLPFIT_CACHE": str(tmp_path), "XLA_FLAGS": ""}
    found = [python(code, when, env=env).strip() for when in ("late", "early", "early")]
    assert found == ["None", "None", "early"]


def test_code_for_several_devices_is_kept_for_their_order(afresh):
    first, second, *_ = jax.devices("cpu")
    found = [afresh(step, devices=own)[1] for own in ([first, second], [second, first]) * 2]
    assert found == [True, True, False, False]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, lambda path: os.truncate(path, 100), lambda path: path.write_text("")],
    ids=["a bit", "cut short", "empty"],
)
def test_a_damaged_entry_is_compiled_again_and_mended(damage, afresh, folder):
    afresh(times)
    damage(*folder.iterdir())
    assert [afresh(times)[1] for _ in range(2)] == [True, False]


def test_one_entry_cannot_pass_for_another(afresh, folder):
    afresh(times, 2.0), afresh(times, 5.0)
    shutil.copy(*folder.iterdir())
    afresh(times, 2.0), afresh(times, 5.0)


def test_a_folder_that_cannot_be_made_or_is_full_costs_only_time(afresh, folder, monkeypatch):
    def run_out(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder.write_text("It is a file.")
    assert [afresh(times)[1] for _ in range(2)] == [True, True]
    folder.unlink()
    monkeypatch.setattr(Path, "replace", run_out)
    assert afresh(times)[1]
    assert not list(folder.iterdir())


def test_it_is_private_and_what_others_could_have_written_is_not_run(afresh, folder):
    afresh(times)
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    assert afresh(times)[1]
    folder.chmod(0o770)
    assert [afresh(times, factor)[1] for factor in (2.0, 5.0)] == [True, True]
    assert list(folder.iterdir()) == [entry]


def test_what_was_used_longest_ago_makes_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 100_000)
    for age, name in enumerate("abcd"):
        before = set(folder.glob("*"))
        cache.write(name.encode(), name * 24_000)
        os.utime(*set(folder.iterdir()) - before, (age, age))
    (folder / "thesis.code").write_bytes(bytes(200_000))
    os.utime(folder / "thesis.code", (0, 0))
    assert cache.read(b"a")
    cache.write(b"e", "e" * 24_000)
    cache.write(b"f", "f" * 30_000)
    assert [name for name in "abcdef" if cache.read(name.encode())] == list("acde")
    assert (folder / "thesis.code").exists()


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, ".cache/mlpfit"),
        ({"XDG_CACHE_HOME": "{}/xdg"}, "xdg/mlpfit"),
        ({"MLPFIT_CACHE": "~/a/b", "XDG_CACHE_HOME": "{}/xdg"}, "a/b"),
        ({"MLPFIT_CACHE": "off"}, None),
        ({"XDG_CACHE_HOME": "relative"}, ".cache/mlpfit"),
        ({"MLPFIT_CACHE": "0"}, None),
    ],
)
def test_where_it_lies(variables, place, afresh, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in (
        {"HOME": "{}", "MLPFIT_CACHE": "", "XDG_CACHE_HOME": ""} | variables
    ).items():
        monkeypatch.setenv(name, value.format(tmp_path))
    afresh(times)
    found = [str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("*.code")]
    assert found == ([place] if place else [])
    assert place or not list(tmp_path.iterdir())


def test_jaxs_settings_and_the_callers_programs_are_left_alone(afresh, folder):
    before = jax.config.values
    afresh(step)
    entries = set(folder.iterdir())
    assert afresh(jax.jit(lambda x: x + 7), 1)[1]
    assert (set(folder.iterdir()), jax.config.values) == (entries, before)


@pytest.mark.parametrize("is_heard", [True, False])
def test_it_works_beside_a_cache_of_jaxs_own(is_heard, afresh, folder, tmp_path, monkeypatch):
    with jaxs_cache_in(str(tmp_path / "jax")):
        afresh(times)
        assert not afresh(times)[1]
        shutil.rmtree(folder)
        if not is_heard:  # As after `jax.monitoring.clear_event_listeners`.
            monkeypatch.setattr("jax._src.monitoring._event_listeners", [])
        afresh(times), afresh(times)  # The code now comes from JAX's, which cannot be stored again.


PROCESS = """
    import hashlib, sys
    import jax, numpy as np, mlpfit

    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.extend([event] * event.endswith("compile_duration"))
    )
    x = np.random.default_rng(0).normal(size=(600, 3))
    layers = [3, *(mlpfit.Dense(int(units), "relu", dropout=0.1) for units in sys.argv[1:]), 1]
    trainer = mlpfit.Trainer(mlpfit.init(layers, seed=0), seed=0, clip_norm=1)
    trainer.fit(x, x[:, 0], epochs=2, validation_split=0.2)
    agent = mlpfit.Trainer(
        np.ones(3), objective=lambda w, b, _, key: jax.random.normal(key, (3,)) @ w, seed=0
    )
    agent.step({"x": x})
    found = repr((trainer.net.to_json(), trainer.history["val_loss"], agent.net.tolist()))
    print(len(compiled), hashlib.sha256(found.encode()).hexdigest(), trainer.kernel)
"""


def processes(cache, *widths):
    """One for each list of widths, all at once: what each compiled, its bytes and its kernel."""
    env = os.environ | {"MLPFIT_CACHE": str(cache), "JAX_PLATFORMS": "cpu"}
    del env["JAX_COMPILATION_CACHE_DIR"]
    command = [sys.executable, "-c", textwrap.dedent(PROCESS)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    running = [subprocess.Popen([*command, *own.split()], env=env, **pipes) for own in widths]
    printed = [process.communicate() for process in running]
    assert [errors for _, errors in printed] == [""] * len(widths)
    return [output.split() for output, _ in printed]


@pytest.mark.slow
def test_processes_share_a_folder_and_a_seed_gives_the_same_bytes_either_way(tmp_path):
    ((compiled, expected, kernel),) = processes("off", "8 8")
    assert int(compiled) > 0
    assert {found for _, found, _ in processes(tmp_path, *["8 8"] * 4)} == {expected}
    used, others = processes(tmp_path, "8 8", "30 7 12")
    assert used == ["0", expected, kernel]
    assert kernel == "xla" or others[0] == "0"
    assert {path.suffix for path in tmp_path.iterdir()} == {".code"}
