"""`fit_table` with its defaults, beside scikit-learn, on real tables that packages ship.

Debian's r-cran-mlbench adds to them. Set MLBENCH if its data folder is not where apt puts it.
"""

import os
import time
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import mlpfit

SPLITS = 3
MLBENCH = Path(os.environ.get("MLBENCH", "/usr/lib/R/site-library/mlbench/data"))
MLBENCH_TARGETS = {
    "BostonHousing": "medv",
    "Ionosphere": "Class",
    "LetterRecognition": "lettr",
    "PimaIndiansDiabetes": "diabetes",
    "Satellite": "classes",
    "Sonar": "Class",
    "Vehicle": "Class",
    "Vowel": "Class",
}


def data_sets():
    from plotnine import data
    from sklearn import datasets

    for name in "digits", "breast_cancer", "wine", "diabetes":
        yield name, getattr(datasets, f"load_{name}")(as_frame=True).frame, "target"
    yield "diamonds", data.diamonds, "price"
    yield "penguins", data.penguins, "species"
    yield "mpg", data.mpg.drop(columns="cty"), "hwy"
    yield "txhousing", data.txhousing.dropna(subset="median").drop(columns="volume"), "median"
    for name, target in MLBENCH_TARGETS.items() if MLBENCH.exists() else ():
        import rdata

        frame = rdata.read_rda(MLBENCH / f"{name}.rda")[name]
        yield name, frame.rename(columns=str), target


def peers(classifies, seed):
    """Given what fit_table does by itself: filled gaps, one-hot categories and scaled numbers."""
    from sklearn import compose, ensemble, impute, neural_network, pipeline, preprocessing

    def prepared(model):
        numbers = pipeline.make_pipeline(
            impute.SimpleImputer(strategy="median", add_indicator=True),
            preprocessing.StandardScaler(),
        )
        columns = compose.make_column_transformer(
            (numbers, compose.make_column_selector(dtype_include="number")),
            remainder=preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        )
        return pipeline.make_pipeline(columns, model)

    if classifies:
        mlp = neural_network.MLPClassifier(random_state=seed)
        trees = ensemble.HistGradientBoostingClassifier(random_state=seed)
    else:
        mlp = compose.TransformedTargetRegressor(
            neural_network.MLPRegressor(random_state=seed),
            transformer=preprocessing.StandardScaler(),
        )
        trees = ensemble.HistGradientBoostingRegressor(random_state=seed)
    return prepared(mlp), prepared(trees)


def compare(frame, target, seed, with_peers=True):
    """The task, and a score and the seconds for each contender, on a quarter held out."""
    from sklearn.metrics import accuracy_score, r2_score
    from sklearn.model_selection import train_test_split

    train, test = train_test_split(frame, test_size=0.25, random_state=seed)
    start = time.perf_counter()
    net = mlpfit.fit_table(train, target=target, seed=seed, progress=False).net
    seconds, classifies = time.perf_counter() - start, net.classes is not None
    score = accuracy_score if classifies else r2_score
    predict = net.predict_labels if classifies else net.predict
    found = [(score(test[target].tolist(), predict(test)), seconds)]
    for model in peers(classifies, seed) if with_peers else ():
        start = time.perf_counter()
        model.fit(train.drop(columns=target), train[target].tolist())
        seconds = time.perf_counter() - start
        found.append((score(test[target].tolist(), model.predict(test)), seconds))
    return "accuracy" if classifies else "R2", found


def tables():
    print(
        f"\ntables: the mean of {SPLITS} splits, with the seconds a fit. Ours compile once a table."
    )
    if not all(map(find_spec, ["sklearn", "plotnine", "rdata"])):
        print("  Skipped: it needs scikit-learn, plotnine and rdata.")
        return
    print("| table | rows | score | fit_table | s | MLP | s | boosting | s |\n" + "|---" * 9 + "|")
    warnings.simplefilter("ignore")
    for name, frame, target in data_sets():
        kinds, found = zip(*(compare(frame, target, seed) for seed in range(SPLITS)), strict=True)
        cells = " | ".join(f"{score:.4f} | {s:.1f}" for score, s in np.mean(found, axis=0))
        print(f"| {name} | {len(frame):,} | {kinds[0]} | {cells} |", flush=True)


ROWS = {"tables": tables}
