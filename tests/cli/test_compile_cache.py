import os
import sys

from helpers import run
from mlpfit.cli.compile_cache import MAX_BYTES


def test_the_cache_makes_room_by_dropping_what_was_used_longest_ago(tmp_path):
    cache = tmp_path / "mlpfit"
    cache.mkdir(mode=0o700)
    for last_use, name in enumerate(["stale", "recent"]):
        with (cache / f"{name}-cache").open("wb") as entry:
            entry.truncate(MAX_BYTES // 2)
        (cache / f"{name}-atime").write_bytes(last_use.to_bytes(8, "little"))
    (cache / "undated-cache").write_text("Its writer was killed.")
    code = (
        "import jax; from mlpfit.cli import compile_cache; compile_cache.turn_on(); jax.jit(abs)(1)"
    )
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": ""}
    assert "cache" not in run(sys.executable, "-c", code, env=env).stderr
    assert sorted(entry.name.split("-")[0] for entry in cache.glob("*-cache")) == [
        "jit_abs",
        "recent",
    ]
