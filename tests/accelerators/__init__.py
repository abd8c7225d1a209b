"""`make gpu-compile`: the library's programs, compiled for an H100 on a machine that has none."""
