"""What is trained on and predicted is what was given."""

import numpy as np
import pandas as pd
import pytest

import mlpfit
from helpers import close
from mlpfit import InputError, fit_table

SMALL = {"hidden": [16], "epochs": 60, "seed": 0}
UNTRAINED = {"hidden": [], "epochs": 0, "validation_split": 0}
NOISE = np.random.default_rng(0).normal(size=60)


def test_rare_large_targets_count_in_full():
    rng = np.random.default_rng(0)
    claim = np.append(rng.uniform(0, 1000, 1984), rng.uniform(80_000, 120_000, 16))
    table = {"plan": ["basic", "fleet"] * 1000, "claim": claim}
    with pytest.warns(UserWarning, match="They count in full"):
        net = fit_table(table, "claim", validation_split=0, **SMALL).net
    assert net.predict(table).sum() == pytest.approx(claim.sum(), rel=0.1)


@pytest.mark.parametrize("text", ["NA", "None", "n/a", "?"])
@pytest.mark.parametrize("name", ["frame", "t.jsonl", "t.parquet"])
def test_text_is_text_where_a_gap_has_a_type_of_its_own(text, name, tmp_path):
    table = frame = pd.DataFrame({"region": ["EU", text, "APAC", None] * 15, "y": NOISE})
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "t.parquet")
    if name != "frame":
        table = tmp_path / name
    net = mlpfit.Net.from_json(fit_table(table, "y", **UNTRAINED).net.to_json())
    assert len(np.unique(net.encode(frame), axis=0)) == 4
    with pytest.warns(UserWarning, match="15 of 60 rows have no target"):
        assert fit_table(table, "region", **UNTRAINED).net.classes == sorted(["EU", text, "APAC"])


def test_na_among_the_codes_of_a_csv_file(tmp_path):
    def classes(regions, **options):
        pd.DataFrame({"x": NOISE, "region": regions}).to_csv(tmp_path / "t.csv", index=False)
        return fit_table(tmp_path / "t.csv", "region", **UNTRAINED, **options).net.classes

    with pytest.raises(InputError, match="line 3, column 'region' is 'NA', which may be a gap"):
        classes(["EU", "NA", "APAC"] * 20)
    assert classes(["EU", "NA", "APAC"] * 20, missing=[]) == ["APAC", "EU", "NA"]
    as_input = fit_table(tmp_path / "t.csv", "x", missing=[], **UNTRAINED).net
    assert as_input.to_json()["mlpfit"]["inputs"]["columns"][0]["levels"] == ["EU", "NA", "APAC"]
    with pytest.warns(UserWarning, match="no target"):
        assert classes(["EU", "NA", "APAC"] * 20, missing="NA") == ["APAC", "EU"]
    with pytest.warns(UserWarning, match="no target"):
        assert classes(["EU", "NA", None] * 20) == ["EU", "NA"]
    with pytest.warns(UserWarning, match="no target"):
        assert classes(["oak", "NA", "elm"] * 20) == ["elm", "oak"]


@pytest.mark.parametrize("start", [0, 1, 20])
@pytest.mark.parametrize(
    "name", ["temperature", "n", "Reynolds number", "filter order", "mode_index"]
)
def test_a_swept_parameter_is_no_identifier(name, start):
    table = {name: start + np.arange(60), "rain": NOISE, "y": NOISE**2}
    assert fit_table(table, "y", **UNTRAINED).net.inputs == [name, "rain"]


@pytest.mark.filterwarnings("ignore:.*no value for any input", "ignore:Unlike in training")
@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize("ending", ["csv", "xlsx", "jsonl"])
def test_predictions_line_up_with_the_rows_of_a_file(names, ending, tmp_path):
    table = pd.DataFrame({name: np.append(NOISE, np.nan) for name in names}).assign(y=1.5)
    net = fit_table(table, "y", **UNTRAINED).net
    net = net.with_weights(mlpfit.init(net.sizes, seed=0))
    # A workbook cannot say that its last row is empty.
    values = [np.nan, 1, np.nan, -1, np.nan][: 4 if ending == "xlsx" else 5]
    new, file = pd.DataFrame(dict.fromkeys(names, values)), tmp_path / f"new.{ending}"
    if ending == "jsonl":
        new.to_json(file, orient="records", lines=True)
    else:
        (new.to_csv if ending == "csv" else new.to_excel)(file, index=False)
    close(net.predict(file), net.predict(new))
