"""Two processes, joined by `jax.distributed` on this machine."""

import os
import pickle
import re
import socket
import subprocess
import sys
import textwrap

import pytest

import mlpfit
from helpers import ROOT, close, numbers, regression
from mlpfit import Trainer, init

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cpu")]
X, Y = regression(101)
JOIN = """
import functools, os, pathlib, pickle, signal, sys, jax, numpy as np, pytest, mlpfit
from helpers import regression
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
address, host = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, host, coordinator_bind_address=address, heartbeat_timeout_seconds=10
)
x, y = regression(101)
@functools.cache
def press_ctrl_c_once():
    os.kill(os.getpid(), signal.SIGINT)
def make(seed):
    net = mlpfit.init([3, 5, 1], seed=host)
    return mlpfit.Trainer(net, optimizer="sgd", lr=0.1, seed=seed, devices="cpu")
"""


def on_two_hosts(code, folder):
    return two_processes(folder, "-c", JOIN + textwrap.dedent(code), "ADDRESS")


def two_processes(folder, *arguments):
    """Each is given the coordinator's address for ADDRESS, and its own number last."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [
        subprocess.Popen(
            [sys.executable, *(address if a == "ADDRESS" else a for a in arguments), str(host)],
            cwd=folder,
            env={k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
            | {
                "JAX_PLATFORMS": "cpu",
                "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path]),
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for host in range(2)
    ]
    try:
        return [(host.communicate(timeout=200)[0], host.returncode) for host in hosts]
    finally:
        for host in hosts:
            host.kill()


def alone(epochs):
    trainer = Trainer(init([3, 5, 1], seed=0), optimizer="sgd", lr=0.1, seed=0)
    trainer.fit(X, Y, epochs=epochs, batch_size=30)
    return trainer


def test_two_hosts_equal_one_device_and_agree_on_every_stop(tmp_path):
    code = """
        trainer = make(seed=host)  # The first host's net and seed are taken.
        trainer.fit(x, y, epochs=3, batch_size=30, validation_data=(x, y))
        trainer.step(x[:7], y[:7])
        trainer.net.save(f"net{host}.json")
        trainer.save(f"run{host}.ckpt")
        assert mlpfit.Trainer.load("run0.ckpt", devices="cpu").net == trainer.net

        stop = trainer.fit(x, y, epochs=9, callback=lambda status: host == 1 and status.epoch == 2)
        assert (stop.stop_reason, stop.epochs) == ("callback", 2)
        assert trainer.fit(x, y, epochs=10**9, timeout=[999, 0.1][host]).stop_reason == "timeout"
        with pytest.raises(mlpfit.InputError):
            trainer.fit(x * [1, np.nan][host], y, epochs=1)
        with pytest.raises(mlpfit.InputError, match="same call"):
            trainer.fit(x[host:], y[host:], epochs=1)
        with pytest.raises([RuntimeError, ZeroDivisionError][host]):
            trainer.fit(x, y, epochs=9, callback=lambda status: 1 / (1 - host))
        with pytest.raises(mlpfit.DivergedError):
            trainer.fit(x * 1e30, y, epochs=1)

        def sweep(net=(3, 5, 1), **changes):
            options = {"lr": [0.1, 0.01], "folds": 3, "epochs": 3, "batch_size": 30} | changes
            return mlpfit.fit_many(net, x, y, optimizer="sgd", devices="cpu", **options)

        trained = set()  # No seed is given, so the first host's is taken.
        many = sweep(callback=lambda status: trained.add(status.member))
        assert trained == [{0, 1, 4, 5}, {2, 3}][host]
        pathlib.Path(f"sweep{host}.pkl").write_bytes(pickle.dumps(many))
        assert len(sweep(lr=0.1, folds=None)) == 1  # The second host has nothing to train.
        with pytest.raises(mlpfit.InputError, match="same call.*lr and vary"):
            sweep(lr=0.1 + host)
        with pytest.raises(mlpfit.InputError):
            sweep(folds=[3, 1][host])
        with pytest.raises([RuntimeError, ZeroDivisionError][host]):
            sweep(epochs=10**9, callback=lambda status: 1 / (1 - host))
        with pytest.raises(KeyboardInterrupt):
            sweep(epochs=10**9, callback=lambda status: host and press_ctrl_c_once())
    """
    for output, status in on_two_hosts(code, tmp_path):
        assert status == 0, output
    single = alone(3)
    single.step(X[:7], Y[:7])
    for host in range(2):
        close(numbers(mlpfit.load(tmp_path / f"net{host}.json")), numbers(single.net), 1e-4)
    assert not (tmp_path / "run1.ckpt").exists()

    first, second = (pickle.loads((tmp_path / f"sweep{i}.pkl").read_bytes()) for i in range(2))
    assert (first.nets, first.table()) == (second.nets, second.table())
    options = {"lr": [0.1, 0.01], "folds": 3, "epochs": 3, "batch_size": 30, "optimizer": "sgd"}
    here = mlpfit.fit_many([3, 5, 1], X, Y, seed=first.table()[0]["seed"], **options)
    close(second.predict(X), here.predict(X))
    close(second.out_of_fold(), here.out_of_fold())


def test_led_members_take_the_first_hosts_seed_and_refuse_different_rows(tmp_path):
    code = """
        from mlpfit.training.runner import Runner

        def trained(rows, seed):
            runner, net = Runner("cpu"), mlpfit.init([3, 5, 1], seed=0)
            options = {"optimizer": "sgd", "lr": 0.1, "epochs": 3, "batch_size": 30}
            member = runner.member(net, {"x": x[:rows], "y": y[:rows]}, seed=seed, **options)
            runner.train([member])
            return member.outcome().nets

        with pytest.raises(mlpfit.InputError, match="same call.*rows"):
            trained(101 - host, seed=0)
        trained(101, seed=host).save(f"net{host}.json")
    """
    for output, status in on_two_hosts(code, tmp_path):
        assert status == 0, output
    for host in range(2):
        close(numbers(mlpfit.load(tmp_path / f"net{host}.json")), numbers(alone(3).net), 1e-4)


def test_all_hosts_stream_if_the_upload_of_one_runs_out_of_memory(tmp_path):
    code = """
        from mlpfit.training.feed import fields
        from mlpfit.training import devices
        from mlpfit.training.feed import feeds
        devices.is_accelerator = lambda device: True
        fields.SMALL_BYTES = feeds.SMALL_BYTES = fields._BLOCK_BYTES = 256
        streamed, read = [], fields.Field.read
        fields.Field.read = lambda *given: streamed.append(read(*given))

        def run_out(*arguments):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        run_out.concatenate = run_out  # So that it can stand in for jax.numpy too.

        def fitted():
            streamed.clear()
            trainer = make(seed=0)
            trainer.fit(x, y, epochs=2, batch_size=32)
            return trainer.net.predict(x)

        held = fitted()
        assert not streamed
        stages = {0: "mlpfit.training.feed.fields.Field.blocks", 1:
                  "mlpfit.training.feed.feeds.jnp"}
        for full_host, stage in stages.items():
            with pytest.MonkeyPatch.context() as patch:
                if host == full_host:
                    patch.setattr(stage, run_out)
                np.testing.assert_allclose(fitted(), held, atol=1e-5)
            assert streamed
    """
    for output, status in on_two_hosts(code, tmp_path):
        assert status == 0, output


def test_a_dead_host_ends_the_other_and_the_checkpoint_resumes(tmp_path):
    code = """
        trainer = make(seed=0)
        def each_epoch(status):
            if (host, status.epoch) == (1, 3):
                os._exit(9)
            trainer.save("run.ckpt")
        trainer.fit(x, y, epochs=10**9, batch_size=30, callback=each_epoch)
    """
    (output, survivor), (_, dead) = on_two_hosts(code, tmp_path)
    assert dead == 9
    assert survivor != 0, output
    resumed = Trainer.load(tmp_path / "run.ckpt")
    resumed.fit(X, Y, epochs=5 - resumed.history.epochs, batch_size=30)
    close(numbers(resumed.net), numbers(alone(5).net), 1e-4)


def test_a_sweep_whose_host_has_died_goes_on_to_the_same_bytes(tmp_path):
    sweep = """
        import time
        def sweep(**more):
            options = {"lr": [1e-4, 0.1, 0.01, 1e-3], "folds": 2, "epochs": 12, "halving": 2}
            return mlpfit.fit_many([3, 5, 1], x, y, seed=0, devices="cpu", **options, **more)
        os.makedirs(f"of{host}", exist_ok=True)  # The hosts share no disk.
        file = f"of{host}/sweep.ckpt"
    """
    dying = """
        def each_epoch(status):
            if status.epoch > 3:
                time.sleep(1.5)
            if host == 1 and status.epoch == 6:
                os._exit(9)
        sweep(checkpoint=file, callback=each_epoch)
    """
    resuming = """
        epochs = []
        resumed = sweep(checkpoint=file, callback=lambda status: epochs.append(status.epoch))
        assert min(epochs, default=4) > 3
        whole = sweep()
        assert (resumed.nets, resumed.table()) == (whole.nets, whole.table())
        assert sorted(own.epochs for own in whole.histories) == [3] * 4 + [6] * 2 + [12] * 2
        with pytest.raises(mlpfit.InputError):
            sweep(checkpoint=file, batch_size=7)
    """
    assert on_two_hosts(sweep + dying, tmp_path)[1][1] == 9
    for output, status in on_two_hosts(sweep + resuming, tmp_path):
        assert status == 0, output
    assert not list((tmp_path / "of1").iterdir())


def test_the_example(tmp_path):
    ends = two_processes(tmp_path, ROOT / "docs" / "examples" / "hosts.py", "ADDRESS", "2")
    assert [status for _, status in ends] == [0, 0], ends
    (loss,) = {re.search(r"Loss (\S+)", printed)[1] for printed, _ in ends}
    assert float(loss) < 0.2
    assert Trainer.load(tmp_path / "hosts.ckpt").history.epochs == 4
