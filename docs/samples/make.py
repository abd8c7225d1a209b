"""Makes the sample files of the manual, in the folder given. All their data is simulated."""

import csv
import json
import sys
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np

import mlpfit
from mlpfit import Dense

Row = dict[str, Any]
PRICE_OF_A_SQUARE_METRE = {"Lille": 3400, "Lyon": 4900, "Nice": 5600}


def house(rng: np.random.Generator) -> Row:
    """Prices rise 4% a year, a lift adds to those of high floors, and some ages are unknown."""
    town = str(rng.choice(list(PRICE_OF_A_SQUARE_METRE)))
    area, floor, age = int(rng.integers(25, 160)), int(rng.integers(7)), int(rng.integers(90))
    has_lift = rng.random() < (0.15 + 0.1 * floor if age > 30 else 0.9)
    days = int(rng.integers(3 * 365))
    price = area * PRICE_OF_A_SQUARE_METRE[town] * 1.04 ** (days / 365) * (1 - age / 400)
    price *= 1 + floor * (0.02 if has_lift else -0.03)
    return {
        "town": town,
        "area": area,
        "floor": floor,
        "lift": "yes" if has_lift else "no",
        "age": age if rng.random() < 0.9 else None,
        "sold": date(2022, 1, 1) + timedelta(days),
        "price": int(round(price * rng.normal(1, 0.05), -3)),
    }


def shot(rng: np.random.Generator) -> Row:
    """The power with which a cannon at 45 degrees hits, with the wind behind or ahead."""
    distance, wind = round(rng.uniform(0.1, 1), 3), round(rng.uniform(-1, 1), 3)
    power = np.sqrt(distance / (1 + 0.4 * wind)) + rng.normal(0, 0.01)
    return {"distance": distance, "wind": wind, "power": round(power, 3)}


def node(kind: str, value: object = None, **children: object) -> Row:
    """A node of a Superalgos tree, which keeps its setting as JSON in a string."""
    config = {} if value is None else {"config": json.dumps({"value": value})}
    return {"type": kind, "name": f"New {kind}", **config, **children}


def superalgos_layer(name: str, units: int, activation: str) -> Row:
    dense = node(
        "Dense Layer",
        dimensionalityUnits=node("Dimensionality Units", units),
        activationFunction=node("Activation Function", activation),
        bias=node("Bias"),
    )
    return node("Sequential layer", id=name, typeOfLayer=node("Basic Layers", layer=dense))


def learning_system() -> Row:
    """A tree for the net that aims the cannon."""
    features = [
        node("Data Feature", featureFormula=node("Feature Formula", code=name))
        for name in ("distance", "wind")
    ]
    inputs = node(
        "Input Layer",
        inputFeatures=node("Input Features", dataFeatures=features),
        savedPayload={"referenceParent": {"id": "hidden"}},
    )
    layers = [superalgos_layer("hidden", 16, "tanh"), superalgos_layer("output", 1, "linear")]
    stack = node("Sequential Model", inputLayer=inputs, layers=layers)
    compiling = node(
        "Compile",
        optimizer=node("Optimizer", optimizerType=node("Optimizer by Name", "adam")),
        lossFunction=node("Loss Function", "meanSquaredError"),
    )
    model = node(
        "Model",
        api=node("Layers API", layersModel=stack),
        compile=compiling,
        fitDataset=node("Fit Dataset", epochs=node("Epochs", 50)),
    )
    network = node("Artificial Neural Network", model=model)
    learning = node("Supervised Learning", typeOfModel=network)
    library = node("TensorFlow Library", typeOfLearning=learning)
    return node("Learning System", machineLearningLibrary=library)


def write_csv(path: Path, rows: list[Row], *, leave_out: str | None = None) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        names = [name for name in rows[0] if name != leave_out]
        writer = csv.DictWriter(file, names, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def make(folder: Path) -> None:
    rng = np.random.default_rng(0)
    houses = [house(rng) for _ in range(703)]
    write_csv(folder / "houses.csv", houses[:600])
    write_csv(folder / "houses-test.csv", houses[600:700])
    write_csv(folder / "houses-new.csv", houses[700:], leave_out="price")
    write_csv(folder / "shots.csv", [shot(rng) for _ in range(500)])
    mlpfit.init([2, 16, 16, 1], seed=0).save(folder / "bot.json")
    mlpfit.init([2, Dense(16, "tanh"), 1], seed=0).save(folder / "tfjs-model", format="tfjs")
    tree = json.dumps(learning_system(), indent=1)
    (folder / "learning-system.json").write_text(f"{tree}\n", "utf-8")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
