import gzip
import io
import os
import pickle
import zipfile
import zlib

import joblib
import numpy as np
import pytest
import safetensors.numpy
from flax import serialization

import mlpfit
from helpers import DATA, python, random_net, regression
from mlpfit import Dense, InputError


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def written(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def zipped(name, content=b""):
    def write(stream):
        with zipfile.ZipFile(stream, "w") as archive:
            archive.writestr(name, content)

    return written(write)


KINDS = {
    "model.pkl": (pickle.dumps(Trap()), "a pickle.*from_sklearn"),
    "model.joblib": (written(lambda stream: joblib.dump(Trap(), stream, compress=3)), "joblib"),
    "old.pkl": (pickle.dumps(Trap(), protocol=0), "a pickle"),
    "model.pt": (zipped("model/data.pkl", pickle.dumps(Trap())), "PyTorch.*from_torch"),
    "model.h5": (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5 file is damaged"),
    "model.msgpack": (serialization.to_bytes({"params": {"w": np.ones(2)}}), "Flax.*from_flax"),
    "many.msgpack": (serialization.to_bytes([np.ones(2)] * 20), "Flax.*from_flax"),
    "model.safetensors": (safetensors.numpy.save({"w": np.ones(2)}), "safetensors.*from_torch"),
    "model.npz": (written(lambda stream: np.savez(stream, w=np.ones(2))), "NumPy arrays"),
    "model.npy": (written(lambda stream: np.save(stream, np.ones(2))), "a NumPy array"),
    "model.tflite": (b"\x1c\0\0\0TFL3" + bytes(9), "TensorFlow Lite"),
    "saved_model.pb": (b"\x08\x01\x12\x03abc", "SavedModel"),
    "frozen.pb": (b"\n\x35\n\x01x", "TensorFlow graph"),
    "tm-model.zip": (zipped("model.json"), "TensorFlow.js model. Unpack"),
    "other.zip": (zipped("notes.txt"), "not a .keras file"),
    "net.json.gz": (gzip.compress(b"{}"), "Unpack it"),
    "net.z": (zlib.compress(b"{}"), "zlib"),
    "model.onnx": (b"version https://git-lfs.github.com/spec/v1\noid sha256:", "git lfs pull"),
    "model.json": (b"\n\n<!DOCTYPE html>\n<html>", "a web page"),
    "empty.onnx": (b"", "ONNX.*empty"),
    "text.keras": (b"Not found", r"\.keras"),
    "model_meta.json": (b'{"inputs": {}, "outputs": {}, "isNormalized": true}', "beside it"),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_known_kind_is_named_with_what_to_do(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    content, message = KINDS[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f": .*{message}"):
        mlpfit.load(name)
    assert os.listdir() == [name]


def test_the_content_tells_the_format_and_code_is_no_net(tmp_path):
    net = random_net([3, 4, 2])
    for form, name in ("onnx", "net.json"), ("mlpjson", "net.onnx"), ("onnx", "model.pb"):
        net.save(tmp_path / name, format=form)
        assert mlpfit.load(tmp_path / name) == net
    for name in "net.h", "net.mjs":
        net.save(tmp_path / name)
        with pytest.raises(InputError, match="code that mlpfit wrote"):
            mlpfit.load(tmp_path / name)


def test_mlpjson_needs_no_other_format_and_no_table_reader(tmp_path):
    code = """
        import sys, mlpfit
        net = mlpfit.load(sys.argv[1])
        net.predict([0] * net.sizes[0])
        net.save(sys.argv[2]), net.save(sys.argv[2], plain=True)
        print(*sys.modules)
    """
    imported = set(python(code, DATA / "stored" / "plain.json", tmp_path / "net.json").split())
    others = (
        "brainjs",
        "c",
        "javascript",
        "keras",
        "onnx",
        "superalgos",
        "tfjs",
        "builder",
        "cursor",
    )
    assert "mlpfit.formats" in imported
    assert not imported & {"jax", "mlpfit.tabular", *(f"mlpfit.formats.{name}" for name in others)}


def test_an_ending_that_promises_another_format_earns_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="gets MlpJson"):
        random_net([3, 2]).save(tmp_path / "net.keras")
    assert mlpfit.load(tmp_path / "net.keras") == random_net([3, 2])


def test_a_checkpoints_net(tmp_path):
    net, file = mlpfit.init([3, Dense(600, "relu", norm="layer"), 500, 1], seed=0), tmp_path / "run"
    trainer = mlpfit.Trainer(net, optimizer="adam", loss=lambda y, target: (y - target) ** 2)
    trainer.fit(*regression(), epochs=1, scale="standard")
    trainer.save(file)
    assert mlpfit.load(file) == trainer.net != net
    assert (
        python("import sys, mlpfit; mlpfit.load(sys.argv[1]); print('jax' in sys.modules)", file)
        == "False\n"
    )
    content = bytearray(file.read_bytes())
    content[len(content) * 9 // 10] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        mlpfit.load(file)


def test_a_checkpoint_of_a_tree(tmp_path):
    net = random_net([3, 1])

    def objective(models, batch, context, key):
        return models["pi"](batch["x"]).mean()

    mlpfit.Trainer({"pi": net, "log_std": np.zeros(1)}, objective=objective).save(tmp_path / "one")
    assert mlpfit.load(tmp_path / "one") == net
    mlpfit.Trainer({"pi": net, "v": net}, objective=objective).save(tmp_path / "two")
    with pytest.raises(InputError, match=r"2 nets.*part .*'pi', 'v'.*Trainer\.load"):
        mlpfit.load(tmp_path / "two")


@pytest.mark.parametrize(
    ("name", "option"),
    [("net.json", "part"), ("net.json", "output"), ("net.onnx", "part"), ("run.ckpt", "output")],
)
def test_a_choice_that_a_file_does_not_offer_is_refused(tmp_path, name, option):
    net = random_net([3, 1])
    (mlpfit.Trainer(net) if name == "run.ckpt" else net).save(tmp_path / name)
    with pytest.raises(InputError, match=f"{option} is for"):
        mlpfit.load(tmp_path / name, **{option: "actor"})


def test_a_part_of_a_released_checkpoint():
    file = DATA / "stored" / "agent-v2.ckpt"
    nets = mlpfit.Trainer.load(file, objective=dict.fromkeys(["shift", "critic"], print)).net
    assert nets["critic"] != nets["critic_target"] == mlpfit.load(file, part="critic_target")


def test_the_checkpoint_of_the_first_release():
    file = DATA / "stored" / "loss-v1.ckpt"
    assert mlpfit.load(file) == mlpfit.Trainer.load(file).net
