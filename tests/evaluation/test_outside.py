"""A team's own models, from the real libraries. All clicks are simulated."""

from functools import cache

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import ulter
from tests.helpers import Lookup, corpus
from ulter.simulation import simulate

OF, CURVE = corpus(), ulter.Bias.assume(eta=1)
SHELF = (10 * OF.grades + np.random.default_rng(0).integers(0, 15, 3000)).astype(int)
TABLE = OF.frame().rename(columns={"f2": "Price now"}).assign(shelf=SHELF, brand=[f"b{n % 7}" for n in SHELF])
NUMBERS = TABLE[["f3", "Price now", "f1"]]  # not in the log's order
MIXED = TABLE[["shelf", "f3", "brand", "f1"]].astype({"shelf": "category", "brand": "category"})
GROUPS, GRADES, QUIET = [10] * 300, OF.grades.astype(int), {"verbose": -1, "n_jobs": 1}
CAT = {"iterations": 10, "verbose": 0, "allow_writing_files": False, "cat_features": ["shelf", "brand"]}


@cache
def log():
    return ulter.read_log(simulate(OF, 1000), TABLE, categorical=["shelf", "brand"])


def fitted(model, X, y=GRADES, **options):
    return model.fit(X, y, **options), model.predict(X)


def classifier(model, X):
    return model.fit(X, GRADES > 0), model.predict_proba(X)[:, 1]


def lightgbm_booster():
    booster = lightgbm.train(QUIET, lightgbm.Dataset(MIXED, GRADES), 10)
    return lightgbm.Booster(model_str=booster.model_to_string()), booster.predict(MIXED)


def xgboost_booster():
    booster = xgboost.train({}, data := xgboost.DMatrix(NUMBERS, GRADES), 10)
    return booster, booster.predict(data)


def pipeline():
    encoded = make_column_transformer((OneHotEncoder(), ["brand"]), remainder="passthrough")
    return fitted(make_pipeline(encoded, Ridge()), TABLE[["brand", "f1"]])


MODELS = {
    "LightGBM booster": lightgbm_booster,
    "LGBMRanker": lambda: fitted(lightgbm.LGBMRanker(n_estimators=10, **QUIET), NUMBERS, group=GROUPS),
    "LGBMClassifier": lambda: classifier(lightgbm.LGBMClassifier(n_estimators=10, **QUIET), MIXED),
    "XGBoost booster": xgboost_booster,
    "XGBRanker": lambda: fitted(xgboost.XGBRanker(n_estimators=10, enable_categorical=True), MIXED, group=GROUPS),
    "CatBoostRanker": lambda: fitted(catboost.CatBoostRanker(**CAT), MIXED, group_id=OF.query),
    "CatBoostClassifier": lambda: classifier(catboost.CatBoostClassifier(**CAT), MIXED),
    "LogisticRegression": lambda: classifier(LogisticRegression(), NUMBERS),
    "pipeline": pipeline,
    "function": lambda: (lambda frame: frame["f1"] ** 3, TABLE["f1"] ** 3),
    "column": lambda: ("price now", TABLE["Price now"]),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_judged_on_its_own_scores(name):
    model, scores = MODELS[name]()
    verdict, known = (ulter.compare(own, None, log(), CURVE) for own in (model, Lookup(OF, np.asarray(scores))))
    assert verdict.lift == pytest.approx(known.lift) and verdict.lift


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: Ridge().fit(NUMBERS.to_numpy(), GRADES), "fitted on an array"),
        (lambda: lightgbm.train(QUIET, lightgbm.Dataset(NUMBERS.to_numpy(), GRADES), 2), "fitted on an array"),
        (lambda: Ridge().fit(NUMBERS.assign(other=1), GRADES), "needs the feature other"),
        (lambda: "my_score", "my_score.*feature_columns"),
        (lambda: lambda frame: pd.Series([1.0]), "one finite score"),
        (lambda: 3, "not a int"),
    ],
)
def test_what_cannot_be_scored_is_refused(model, message):
    with pytest.raises(ulter.UlterError, match=message):
        ulter.compare(model(), None, log(), CURVE)
