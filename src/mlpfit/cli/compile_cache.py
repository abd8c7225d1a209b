"""Keeping compiled code between commands."""

import os
from contextlib import suppress
from pathlib import Path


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
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
