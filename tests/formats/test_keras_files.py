"""What Keras and TensorFlow.js's converter wrote. `tests/formats/libraries` has Keras itself."""

import io
import json
import random
import shutil
import zipfile

import h5py
import numpy as np
import pytest

import mlpfit
from helpers import DATA, close, net_or_none
from mlpfit import InputError

SAMPLES = DATA / "keras"
FILE, WEIGHTS = SAMPLES / "keras3-norms.keras", "model.weights.h5"
KERNEL = "layers/dense/vars/0"


@pytest.mark.parametrize(
    "path", sorted(p for p in SAMPLES.iterdir() if p.suffix != ".json"), ids=lambda path: path.name
)
def test_recorded_models(path):
    version, model, *_ = path.stem.split("-")
    expected, net = json.loads((SAMPLES / f"{version}-{model}.json").read_text()), mlpfit.load(path)
    close(net.predict(expected["x"]), expected["y"], 2e-6)
    assert len(net.layers) == {"norms": 3, "residual": 5, "activations": 11, "nested": 4}[model]
    assert net.scaling is None


def members():
    with zipfile.ZipFile(FILE) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def packed(file, content, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, own in content.items():
            archive.writestr(name, own)
    return file


def with_weights(file, change):
    weights = io.BytesIO(members()[WEIGHTS])
    with h5py.File(weights, "r+") as stored:
        change(stored)
    return packed(file, members() | {WEIGHTS: weights.getvalue()})


@pytest.mark.parametrize("prefix", ["_layer_checkpoint_dependencies/", "layers\\"])
def test_the_paths_of_keras_2(tmp_path, prefix):
    def rename(stored):
        for name in list(stored["layers"]):
            stored.move(f"layers/{name}", prefix + name)

    assert mlpfit.load(with_weights(tmp_path / "any name", rename)) == mlpfit.load(FILE)


def virtual(stored, outside):
    layout = h5py.VirtualLayout((4, 4), "f4")
    layout[:] = h5py.VirtualSource(outside, "w", (4, 4))
    stored.create_virtual_dataset(KERNEL, layout)


@pytest.mark.parametrize(
    ("put", "message"),
    [
        (lambda stored, outside: None, "has no 'layers/dense/vars/0'"),
        (
            lambda stored, outside: stored.update({KERNEL: h5py.ExternalLink(outside, "w")}),
            "has no",
        ),
        (
            lambda stored, outside: stored.create_dataset(KERNEL, (4, 4), "f4", external=outside),
            "outside",
        ),
        (virtual, "outside"),
        (
            lambda stored, outside: stored.create_dataset(
                KERNEL, (10**6, 10**6), "f4", chunks=True
            ),
            "shape",
        ),
        (lambda stored, outside: stored.update({KERNEL: np.ones((4, 4), "i1")}), "int8"),
        (lambda stored, outside: stored.update({KERNEL: np.full((4, 4), np.nan)}), "is nan"),
    ],
)
def test_weights_that_cannot_be_used(tmp_path, put, message):
    with h5py.File(tmp_path / "outside.h5", "w") as outside:
        outside["w"] = np.ones((4, 4), "f4")

    def replace(stored):
        del stored[KERNEL]
        put(stored, str(tmp_path / "outside.h5"))

    with pytest.raises(InputError, match=message):
        mlpfit.load(with_weights(tmp_path / "m.keras", replace))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.attrs.pop("model_config"), "no Keras model.*from_keras"),
        (lambda stored: stored.attrs.pop("keras_version"), "damaged"),
        (lambda stored: stored.attrs.update(model_config=[1, 2]), "damaged|not JSON"),
        (lambda stored: stored.pop("model_weights/dense"), "has no 'dense/kernel'"),
        (
            lambda stored: stored.copy("model_weights/dense/dense", "model_weights/dense/again"),
            "Two weights are called",
        ),
    ],
)
def test_h5_files_that_cannot_be_used(tmp_path, change, message):
    file = shutil.copy(SAMPLES / "keras2-nested.h5", tmp_path / "any name")
    with h5py.File(file, "r+") as stored:
        change(stored)
    with pytest.raises(InputError, match=message):
        mlpfit.load(file)


def test_archives_that_cannot_be_used(tmp_path):
    file, content = tmp_path / "m.keras", FILE.read_bytes()
    size = content.rindex(WEIGHTS.encode()) - 22  # Its entry in the zip's directory
    flipped = content.index(b"\x89HDF") + 5000
    cases = {
        "cut short": content[:-99],
        "unpacks to 2,147,483,648 bytes": content[:size] + b"\0\0\0\x80" + content[size + 4 :],
        "CRC": content[:flipped] + b"?" + content[flipped + 1 :],
        "holds metadata.json": packed(io.BytesIO(), {"config.json": "", WEIGHTS: ""}).getvalue(),
        "config.json: This is not": packed(
            io.BytesIO(), members() | {"config.json": "{"}
        ).getvalue(),
        "h5 is damaged": packed(io.BytesIO(), members() | {WEIGHTS: "text"}).getvalue(),
        "does not use": packed(io.BytesIO(), members(), zipfile.ZIP_BZIP2).getvalue(),
    }
    for message, damaged in cases.items():
        file.write_bytes(damaged)
        with pytest.raises(InputError, match=message):
            mlpfit.load(file)


def test_only_input_error_comes_of_a_damaged_directory(tmp_path):
    file, content, rng, outcomes = tmp_path / "m.keras", FILE.read_bytes(), random.Random(0), set()
    for _ in range(300):
        damaged = bytearray(content)
        damaged[rng.randrange(-220, 60)] = rng.randrange(256)
        file.write_bytes(damaged)
        outcomes.add(net_or_none(file) is None)
    assert outcomes == {True, False}
