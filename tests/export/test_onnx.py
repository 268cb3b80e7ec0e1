"""The ONNX export, in the real ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import ulter
from tests.helpers import corpus
from ulter.export.bundle import bundle
from ulter.simulation import simulate


def features(kind):
    of, rng = corpus(), np.random.default_rng(0)
    table = of.frame().assign(f1=np.where((of.grades == 0) & (rng.random(3000) < 0.6), np.nan, of.features[:, 0]))
    brands = np.array([f"é{number}" for number in range(120)])
    categories = {
        "brand": np.where(
            rng.random(3000) < 0.1, None, brands[(40 * of.grades + rng.integers(0, 40, 3000)).astype(int)]
        ),
        "tags": ["|".join(["x", "y"][: int(grade)]) or None for grade in of.grades],
    }
    return {
        "numbers": table,
        "both": table.assign(**categories),
        "categories": table[["query_id", "doc_id"]].assign(**categories),
    }[kind]


@pytest.mark.parametrize("kind", ["numbers", "both", "categories"])
@pytest.mark.parametrize(
    ("learner", "preparation"), [("trees", "quantile"), ("trees", "standard"), ("svm", "standard")]
)
def test_onnx_runtime_gives_the_models_scores(kind, learner, preparation):
    table = features(kind)
    log = ulter.read_log(simulate(corpus(), 6000), table, categorical=[] if kind == "numbers" else ["brand", "tags"])
    model = ulter.train(log, ulter.Bias.assume(eta=1), learner, preparation=preparation, context=False)
    files = bundle(model, "onnx", name="shop", depth=10)
    onnx.checker.check_model(files["model.onnx"], full_check=True)
    session, columns = onnxruntime.InferenceSession(files["model.onnx"]), files["inputs.json"]

    samples = pd.DataFrame([sample["features"] for sample in files["samples.json"]["samples"]])
    empty = pd.DataFrame([dict.fromkeys(model.features)])
    for frame in (table, samples, empty):
        given = {
            "numbers": frame[columns["numbers"]].to_numpy(np.float32),
            "categories": frame[columns["categories"]].fillna("").to_numpy(object),
        }
        (scores,) = session.run(None, {name: given[name] for name in given if columns[name]})
        np.testing.assert_allclose(scores[:, 0], model.predict(frame), atol=2e-5, rtol=1e-5)
