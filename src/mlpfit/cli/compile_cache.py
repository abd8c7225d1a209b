"""Keeping compiled code between commands."""

import os
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 100 * 2**20


def turn_on() -> None:
    """JAX runs what it finds in its cache, so a folder that others can write to is not used."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] or not hasattr(os, "getuid"):
        return
    with suppress(OSError, RuntimeError):  # With no home to write to, fit without a cache.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mlpfit")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            _remove_undated(folder)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            if jax.config.values["jax_compilation_cache_max_size"] < 0:  # The user has set none.
                jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)


def _remove_undated(folder: Path) -> None:
    """A cache with a bound stores nothing more while any entry lacks the file of its last use.

    JAX writes that file second, so a process that is killed in between leaves such an entry.
    """
    for entry in folder.glob("*-cache"):
        if not entry.with_name(entry.name.removesuffix("-cache") + "-atime").exists():
            entry.unlink(missing_ok=True)
