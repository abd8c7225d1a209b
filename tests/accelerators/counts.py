"""Compile for an H100 with no card, and count what the host launches. Nothing is run or timed."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"
# A program from a cache is not dumped.
os.environ.update(JAX_ENABLE_COMPILATION_CACHE="false", MLPFIT_CACHE="off")

import jax
import jax.numpy as jnp
import numpy as np

import mlpfit
from accelerators import h100
from accelerators.programs import Compiled, compiler_of
from mlpfit.kernel.library import cores

SIZES = [16, 64, 64, 1]
X, Y = np.zeros((2**15, 16), np.float32), np.zeros(2**15, np.float32)
HEADINGS = "launches a call", "launches a step", "waits a step", "kernels a step"


def one_net(devices, precision="highest", **options):
    trainer = mlpfit.Trainer(mlpfit.init(SIZES), precision=precision, devices=devices)
    trainer.fit(X, Y, epochs=1, **options)


def many_nets(devices):
    mlpfit.fit_many(SIZES, X, Y, seeds=range(1024), epochs=1, devices=devices)


def many_shapes(devices):
    """Three shapes, each with 4 rates and 8 seeds."""
    grid = {"lr": [1e-4, 1e-3, 1e-2, 1e-1], "vary": {"hidden": [[32], [64, 64], [32] * 3]}}
    x, y, watched = X[:640], Y[:640], {"validation_split": 0.2, "patience": 5}
    mlpfit.fit_many([16, 1], x, y, seeds=range(8), epochs=20, devices=devices, **grid, **watched)


def evaluation(devices):
    mlpfit.Trainer(mlpfit.init(SIZES), devices=devices).evaluate(X, Y)


def agent(devices, method="step", every=2):
    """An actor with twin critics and their targets, as in TD3."""

    def values(critics, x, action):
        return jnp.stack([critic(jnp.hstack([x, action]))[:, 0] for critic in critics])

    def critic_loss(models, batch, context, key):
        ahead = values(models["critics_target"], batch["next"], models["actor"](batch["next"]))
        goal = batch["reward"] + 0.99 * ahead.min(0)
        return jnp.mean((values(models["critics"], batch["x"], batch["action"]) - goal[None]) ** 2)

    def actor_loss(models, batch, context, key):
        return -values(models["critics"], batch["x"], models["actor"](batch["x"])).mean()

    critics = [mlpfit.init([17, 64, 64, 1]) for _ in range(2)]
    trainer = mlpfit.Trainer(
        {"actor": mlpfit.init(SIZES), "critics": critics},
        objective={"critics": critic_loss, "actor": actor_loss},
        targets={"critics": 0.005},
        every={"actor": every},
        devices=devices,
    )
    batch = {"x": X[:256], "next": X[:256], "action": X[:256, :1], "reward": Y[:256]}
    if method == "step_many":
        batch = {name: np.stack([rows] * 8) for name, rows in batch.items()}
    getattr(trainer, method)(batch)


class Counts(NamedTuple):
    """All but the first are for one step, or for the whole call if it has no loop."""

    launches_a_call: float
    launches: float
    waits: float
    kernels: float

    @classmethod
    def of(cls, compiled: Compiled) -> "Counts":
        """Of the first loop, which is the unrolled one where there are two."""
        program, steps = compiled.thunks, compiled.unroll
        loops = program.loops()
        if not loops:
            return cls(program.launches(), 0, program.branches(), program.kernels())
        driven = [loop for loop, captured in loops if not captured]
        a_call = program.launches() - sum(loop.launches() for loop in driven)
        first, captured = loops[0]
        if captured:
            # A loop that validates goes over epochs, and has that of the steps inside it.
            first, _ = next((own for thunk in first.inner for own in thunk.loops()), loops[0])
            return cls(a_call, 0, 0, first.kernels() / steps)
        # The host skips the test of a loop whose length it knows, and waits for any other.
        tests = "known_trip_count" not in compiled.text
        launches = first.launches() + tests * len(first.test)
        waits = tests + sum(thunk.branches() for thunk in first.inner)
        return cls(a_call, launches / steps, waits / steps, first.kernels(tests=tests) / steps)


@dataclass
class Case:
    """A public call, and the bounds for one of its programs. None means that it is not counted."""

    name: str
    call: Callable
    captured: Counts | None
    driven: Counts | None
    """Where the host drives the loop."""
    program: str = "train"
    cards: int = 1
    cuda: str = "13.0"
    on_cublas: bool = False
    """A card times cuBLAS against Triton for each product. With no card, Triton always wins."""
    run: int = 0
    members: int | None = None
    """How many must share the program of that run."""


def one_graph(kernels):
    return Counts(launches_a_call=1, launches=0, waits=0, kernels=kernels)


def unrolled(kernels):
    return Counts(launches_a_call=2, launches=1 / 4, waits=0, kernels=kernels)


CASES = [
    Case("one net", one_net, one_graph(17), unrolled(17)),
    Case("one net, tf32", partial(one_net, precision="tf32"), one_graph(17), unrolled(17)),
    Case("one net, bfloat16", partial(one_net, precision="bfloat16"), one_graph(17), unrolled(17)),
    # By default XLA keeps each step's all-reduce out of the graphs on either side of it.
    Case("one net on four cards", one_net, None, Counts(2, 3, 0, 26), cards=4),
    Case("1,024 nets", many_nets, one_graph(21), unrolled(16)),
    Case("their shuffle", many_nets, None, Counts(4, 0, 0, 4), "row_numbers"),
    Case("their gather", many_nets, None, Counts(2, 0, 0, 2), "gather"),
    Case(
        "one net, validating",
        partial(one_net, validation_split=0.2, patience=5),
        one_graph(17),
        None,
        "validate",
    ),
    *(
        Case(
            f"a sweep's shape {i + 1} of 3",
            many_shapes,
            one_graph(n),
            None,
            "validate",
            run=i,
            members=32,
        )
        for i, n in enumerate((13, 19, 23))
    ),
    Case("evaluate", evaluation, one_graph(9), None, "score"),
    Case("an agent's step", agent, one_graph(135), None, "step"),
    Case("an agent's step_many", partial(agent, method="step_many"), one_graph(135), None, "steps"),
    Case("an agent's step, every=1", partial(agent, every=1), None, one_graph(80), "step"),
    # Before CUDA 12.9, no graph can hold a cuBLAS product that XLA has fused with a slice.
    Case("one net, CUDA 12.8", one_net, one_graph(21), None, cuda="12.8", on_cublas=True),
]


def start(case: Case, pool: ThreadPoolExecutor, *, captured: bool) -> Future[Compiled]:
    cards = h100.devices(case.cards, case.cuda)
    compiler = compiler_of(case.call, cards, case.program, captured, case.run)
    return pool.submit(compiler, xla_gpu_enable_triton_gemm=not case.on_cublas)


def check(case: Case, bounds: Counts, compiling: Future[Compiled]) -> list[str]:
    """Print a row, and give its faults."""
    counts = Counts.of(compiling.result())
    cells = (f"{found:g} ({most:g})" for found, most in zip(counts, bounds, strict=True))
    print(f"  {case.name:26}" + "".join(f"{cell:>17}" for cell in cells), flush=True)
    if case.members not in (None, members := compiling.result().members):
        return [f"{case.name}: {members} members run together, but {case.members} should."]
    return [
        f"{case.name}: {found:g} {what}, but the bound is {most:g}."
        for what, found, most in zip(HEADINGS, counts, bounds, strict=True)
        if found > most
    ]


def main(names: list[str]) -> int:
    jax.config.update("jax_num_cpu_devices", 4)
    cases = [case for case in CASES if not names or any(name in case.name for name in names)]
    if not cases:
        sys.exit(f"No case has any of {names} in its name.")
    print(f"Compiled for an {h100.NAME} by jax {jax.__version__}. Bounds are in brackets.")
    print(" " * 28 + "".join(f"{heading:>17}" for heading in HEADINGS))
    with ThreadPoolExecutor(cores()) as pool:
        in_graph = [case for case in cases if case.captured and h100.HAS_DRIVER]
        captured = [(case, case.captured, start(case, pool, captured=True)) for case in in_graph]
        by_host = [case for case in cases if case.driven]
        driven = [(case, case.driven, start(case, pool, captured=False)) for case in by_host]
        faults = []
        for title, rows in ("With loops and branches in the graph", captured), ("Without", driven):
            if rows:
                print(title)
            faults += [fault for row in rows for fault in check(*row)]
    if not h100.HAS_DRIVER:
        print("To count those with loops in the graph too, give PYTHON=python3.12 or later.")
    for fault in faults:
        print(fault, file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
