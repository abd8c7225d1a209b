"""The examples and the notebooks, run as a user would, and judged by what they print."""

import gzip
import json
import re
import subprocess
import sys
import time

import gymnasium as gym
import nbformat
import numpy as np
import pytest
from sklearn.datasets import load_digits

import mlpfit
from helpers import ROOT, node, run
from run_notebooks import NOTEBOOKS, execute


def example(name, *arguments):
    return run(sys.executable, ROOT / "docs" / "examples" / f"{name}.py", *arguments).stdout


def figure(pattern, text):
    return float(re.search(pattern, text)[1])


def test_digits(tmp_path):
    printed = example("digits", tmp_path)
    assert figure(r"gets ([\d.]+)%", printed) > 95
    assert f"Kernel: {mlpfit.Trainer(mlpfit.init([1, 1])).kernel}" in printed


def test_mnist_reads_idx_files_gzipped_or_not(tmp_path):
    digits = load_digits()
    images = np.pad(np.kron(digits.images * 15, np.ones((1, 3, 3))), [(0, 0), (2, 2), (2, 2)])
    for part, rows, ending in ("train", slice(1500), ".gz"), ("t10k", slice(1500, None), ""):
        for kind, array in ("images-idx3", images[rows]), ("labels-idx1", digits.target[rows]):
            heading = np.array([0x800 + array.ndim, *array.shape], ">u4")
            content = heading.tobytes() + array.astype(np.uint8).tobytes()
            file = tmp_path / f"{part}-{kind}-ubyte{ending}"
            file.write_bytes(gzip.compress(content) if ending else content)
    assert figure(r"(\d+)/297 correct", example("mnist", tmp_path, "--epochs", 100)) > 240


@pytest.mark.parametrize(("name", "steps"), [("dqn", 10_000), ("ppo", 10_240)])
def test_agents_do_far_better_than_chance(name, steps):
    assert figure(r"Best greedy return: ([\d.]+)", example(name, "--steps", steps)) > 60


def test_ppo_in_jax_saves_a_plain_policy_that_balances_gymnasiums_pole(tmp_path):
    printed = example("ppo_in_jax", tmp_path / "policy.json", "--seed", 1)
    returns = [float(word) for word in re.search(r"each seed: (.*)", printed)[1].split()]
    assert len(returns) == 4
    assert figure(r"the best, with ([\d.]+)", printed) == max(returns)
    layers = json.loads((tmp_path / "policy.json").read_text())["layers"]
    weights = [(np.reshape(layer["w"], (len(layer["b"]), -1)), layer["b"]) for layer in layers]

    def act(x):
        for w, b in weights:
            logits = w @ x + b
            x = np.maximum(logits, 0)
        return logits.argmax()

    env, total, episodes = gym.make("CartPole-v1"), 0.0, 20
    for seed in range(episodes):
        (state, _), is_over = env.reset(seed=seed), False
        while not is_over:
            state, reward, fell, timed_out, _ = env.step(act(state))
            total, is_over = total + reward, fell or timed_out
    assert total / episodes >= 475


def test_sac_swings_the_pendulum_up_and_acts_alike_in_node(tmp_path):
    node("--version")
    assert len((ROOT / "docs" / "examples" / "sac.py").read_text("utf-8").splitlines()) < 100
    printed = example("sac", "--out", tmp_path)
    assert figure(r"after 9,000 updates: (\S+)", printed) > -200
    assert figure(r"differ by at most (\S+)", printed) < 1e-4


def test_sac_that_is_killed_or_stopped_resumes_to_the_same_bytes(tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    example("sac", "--out", whole, "--steps", 6000)
    example("sac", "--out", cut, "--steps", 1234, "--resume")  # In the middle of an episode.
    file, script = cut / "sac.ckpt", ROOT / "docs" / "examples" / "sac.py"
    stopped = file.stat().st_ino
    with subprocess.Popen([sys.executable, script, "--out", cut, "--resume"]) as process:
        while file.stat().st_ino == stopped and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    assert process.returncode < 0
    example("sac", "--out", cut, "--steps", 6000, "--resume")
    for name in "sac.ckpt", "policy.mjs":
        assert (cut / name).read_bytes() == (whole / name).read_bytes()


def test_self_play_never_loses_and_javascript_moves_alike(tmp_path):
    node("--version")
    printed = example("self_play", "--out", tmp_path / "net.json")
    assert "It never loses." in printed
    assert re.search(r"same move on (\d+) of \1 boards", printed)
    assert set(mlpfit.load(tmp_path / "net.json").to_json()) == {"sizes", "layers"}


def test_many_seeds():
    printed = example("many_seeds", "--steps", 200)
    assert figure(r"sin\(1\) = ([\d.]+)", printed) == pytest.approx(np.sin(1), abs=0.05)


def kinds_of_output(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return [kind for output in outputs for kind in output.get("data", [output.get("name")])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebooks_run_and_are_stored_with_small_outputs(path):
    stored, fresh = kinds_of_output(nbformat.read(path, 4)), kinds_of_output(execute(path))
    assert fresh.count("image/png") == stored.count("image/png") > 0
    assert "stderr" not in fresh
    assert "stderr" not in stored
    assert path.stat().st_size < 150_000
