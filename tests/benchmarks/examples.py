"""What the programs in `docs/examples` achieve, over five seeds."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
AGENTS = "dqn", "ppo", "sac", "self_play", "ppo_in_jax"
ARGUMENTS = {"ppo_in_jax": ["policy.json"]}
SEEDS = range(5)


def run(name, *arguments):
    """The lines that an example prints, and its seconds as a new process."""
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        printed = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
        return printed.stdout.splitlines(), time.perf_counter() - start


def examples():
    for name in AGENTS:
        print(f"\n{name}.py")
        for seed in SEEDS:
            printed, seconds = run(name, *ARGUMENTS.get(name, []), "--seed", str(seed))
            print(f"  seed {seed}, {seconds:.0f} s: {' | '.join(printed[-3:])}", flush=True)
    printed, seconds = run("many_seeds")
    print(f"\nmany_seeds.py, {seconds:.0f} s", *printed, sep="\n  ")


ROWS = {"examples": examples}
