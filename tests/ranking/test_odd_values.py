"""Values that training never met, or met as stand-ins, and ids and categories that look like something else."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import corpus
from ulter.export.spreadsheet import as_csv
from ulter.simulation import simulate

NUMBERS = [f"f{n}" for n in range(1, 7)]
BIAS = ulter.Bias.assume(eta=1)


def train(frame, learner="linear", categorical=(), **options):
    log = ulter.read_log(simulate(corpus(), 6000), frame, categorical=list(categorical))
    return ulter.train(log, BIAS, learner, **options)


@pytest.mark.parametrize("preparation", ["quantile", "standard"])
@pytest.mark.parametrize("learner", ["linear", "trees", "position"])
def test_a_value_never_missing_in_training_scores_as_the_training_median(learner, preparation):
    frame = corpus().frame()
    frame[NUMBERS] = 50 + np.exp(frame[NUMBERS])  # skewed and far from 0, so that 0, the mean and the median differ
    model = train(frame, learner, preparation=preparation)
    name = next(iter(model.importance))
    missing = model.predict(frame.assign(**{name: np.nan}))
    # The position learner has a row for each place where a result was shown, so its median is of those.
    shares = np.linspace(0.45, 0.55, 41) if learner == "position" else [0.5]
    middle = frame[name].quantile(shares, interpolation="lower")
    assert any(np.allclose(missing, model.predict(frame.assign(**{name: value}))) for value in middle)
    assert not any(np.allclose(missing, model.predict(frame.assign(**{name: x}))) for x in (0, frame[name].mean()))


@pytest.mark.parametrize(("sentinel", "rows"), [(-np.inf, 1), (np.inf, 1), (1e30, 1), (-9999, 1), (1e30, 150)])
def test_a_sentinel_does_not_erase_a_features_effect(sentinel, rows):
    frame = corpus().frame()
    clean = train(frame, preparation="standard")
    name = next(iter(clean.importance))
    spoilt = frame.assign(
        **{name: frame[name].mask(frame.index % 20 == 0, sentinel).where(frame.index < 20 * rows, frame[name])}
    )
    model = train(spoilt, preparation="standard")

    def effect(ranker):
        return np.diff(ranker.predict(frame.iloc[[0, 0]].assign(**{name: [-1.0, 1.0]})))[0]

    assert effect(model) == pytest.approx(effect(clean), rel=0.1 if rows == 1 else 0.5)
    assert np.abs(model.predict(spoilt)).max() < 2 * np.abs(clean.predict(frame)).max()


def test_a_heavy_tail_is_no_sentinel():
    frame = corpus().frame()
    frame[NUMBERS] = np.exp(3 * frame[NUMBERS])
    assert all("slope" in term for term in train(frame, preparation="standard").terms)


@pytest.mark.parametrize(
    "levels", [["007", "7"], ["1.50", "1.5"], ["1e3", "+5"], ["9007199254740993", "1"], ["3", "4"]]
)
def test_a_category_scores_the_same_as_csv_and_as_json(levels, tmp_path):
    import mlflow.pyfunc
    from mlflow.pyfunc.scoring_server import invocations

    from ulter.ops.registry.packaging import package

    frame = corpus().frame().assign(code=lambda rows: np.where(rows.pop("f1") > 0, *levels))
    model = train(frame, categorical=["code"])
    served = mlflow.pyfunc.load_model(str(package(model, {}, tmp_path)))
    rows = frame.iloc[[0, 0, 0]][model.features].assign(code=[*levels, None])
    wanted = model.predict(rows)
    assert len(set(wanted)) == 3
    as_json = json.dumps({"dataframe_records": json.loads(rows.to_json(orient="records"))})
    for kind, body in (("text/csv", rows.to_csv(index=False)), ("application/json", as_json)):
        reply = invocations(body, kind, served, served.metadata.get_input_schema())
        np.testing.assert_allclose(json.loads(reply.response)["predictions"], wanted)
    if levels == ["3", "4"]:
        np.testing.assert_allclose(served.predict(rows.assign(code=[3, 4, np.nan])), wanted)


def test_ids_stay_exact_unless_a_spreadsheet_could_run_them():
    exact = ["-abc", "-x_Y-9", "@ann", "+4420", "-7", "007", "a=b"]
    formulas = ["=1+1", "=A1", "-2+3+cmd|' /C calc'!A0", "@SUM(A1)", '+HYPERLINK("x")', "\t=1"]

    def read_back(**options):
        text = as_csv(pd.DataFrame({"doc_id": exact + formulas, "score": -0.5}), **options)
        rows = pd.read_csv(io.StringIO(text), dtype={"doc_id": str})
        assert (rows["score"] == -0.5).all()
        return rows["doc_id"].tolist()

    assert read_back() == exact + [f"'{text}" for text in formulas]
    assert read_back(all_as_text=True) == [f"'{text}" for text in exact + formulas]
